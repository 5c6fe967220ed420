"""Two gloo ranks on loopback. The adapter is written out here, since importing PEFT in each rank is slow."""

import socket
import warnings
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn

from grpokit_checkpointing import enable_checkpointing

IDS = torch.arange(8).view(2, 4)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, 4).requires_grad_(False)
        self.down, self.up = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)

    def forward(self, hidden):
        return (self.base(hidden) + self.up(self.down(hidden))).tanh()


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(8, 4).requires_grad_(False), Lora(), Lora())


def gradients(model, ids):
    model.zero_grad()
    model(ids).square().mean().backward()
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def check_rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    expected = gradients(build(), IDS)
    for reentrant in (False, True):
        model = build()
        enable_checkpointing(model, reentrant=reentrant)
        parallel = nn.parallel.DistributedDataParallel(model)
        # DDP reports a parameter that it missed only in the next iteration.
        for _ in range(2):
            with warnings.catch_warnings(action="error", category=UserWarning):
                torch.testing.assert_close(gradients(parallel, IDS[rank]), expected)
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.slow
def test_lora_on_two_ranks_matches_one_uncheckpointed_process(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), nprocs=2)
