"""Give each of torchrun's attempts a store of its own to connect through.

torchrun keeps one store over its restarts, so a new rank may read the address of a dead one, and fail to start. Its
count of restarts cannot tell the attempts apart, as each node keeps its own.
"""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

_servers: list[object] = []  # alive until torch shares it


def use_fresh_store(timeout: timedelta) -> None:
    """Call it before the process group starts."""
    environment = os.environ
    may_restart = int(environment.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
    if not may_restart or environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or dist.is_initialized():
        return
    host, rank, size = environment["MASTER_ADDR"], int(environment["RANK"]), int(environment["WORLD_SIZE"])
    old = dist.PrefixStore("grpokit", dist.TCPStore(host, int(environment["MASTER_PORT"]), timeout=timeout))
    if rank == 0:
        _servers.append(server := dist.TCPStore(host, 0, is_master=True, wait_for_workers=False, multi_tenant=True))
        port = str(server.port)
        _answer_all(old, port, size, time.monotonic() + timeout.total_seconds())
    else:
        old.set(f"question/{rank}", question := uuid.uuid4().hex)
        port, attempt = old.get(f"answer/{question}").decode().split()
        old.set(f"heard/{attempt}/{rank}", "")
    environment.update(MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="False")


def _answer_all(store: dist.Store, port: str, size: int, deadline: float) -> None:
    """A question may still be that of a dead rank, so each is answered until its rank says that it has heard."""
    attempt = uuid.uuid4().hex
    while waiting := [rank for rank in range(1, size) if not store.check([f"heard/{attempt}/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {waiting[0]} has not started within ddp_timeout. Its own output may say why.")
        for rank in waiting:
            store.set(f"answer/{store.get(f'question/{rank}').decode()}", f"{port} {attempt}")
        time.sleep(0.05)
