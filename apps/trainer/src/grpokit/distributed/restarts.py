"""Recognise the folder of a run that torchrun has started again, and check that all ranks see that folder."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

from grpokit.distributed.ranks import Ranks

_FILE_NAME = "_launch.json"
_CACHED = 60  # seconds for which a network file system may hide a new file


def is_restart(run: Path) -> bool:
    """Whether an earlier process under this same launcher was training in this folder."""
    launcher, process = _identity()
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    claims = _claims(run)
    return any(theirs == launcher for theirs, _ in claims) and [launcher, process] not in claims


def claim(run: Path, ranks: Ranks) -> None:
    if ranks.group is None:
        return
    claims = ranks.all_gather(_identity())

    def write() -> None:
        run.mkdir(parents=True, exist_ok=True)
        draft = run / f"{_FILE_NAME}.new"
        draft.write_text(json.dumps(claims))
        draft.replace(run / _FILE_NAME)

    ranks.on_main(write)
    deadline = time.monotonic() + _CACHED
    while _claims(run) != claims:
        if time.monotonic() > deadline:
            raise ValueError(
                f"Rank {ranks.index} does not see the files that rank 0 writes to {run}. "
                "Put output_dir on a file system that all nodes share."
            )
        time.sleep(0.5)


def _identity() -> list[str]:
    launcher = psutil.Process(os.getppid() or os.getpid())
    return [f"{socket.gethostname()} {launcher.pid} {launcher.create_time():.0f}", str(os.getpid())]


def _claims(run: Path) -> list[list[str]]:
    with suppress(OSError, TypeError, ValueError):
        return [[launcher, process] for launcher, process in json.loads((run / _FILE_NAME).read_text())]
    return []
