"""`--num_processes`: hand the command to torchrun."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from grpokit.cli.job import Job
from grpokit.errors import UsageError


def ran_in_processes(job: Job, values: Mapping[str, object], command: Sequence[str]) -> bool:
    """Start the processes that the flags ask for and wait for them, unless this is one of them."""
    if command[0] != "train":
        job = replace(job, max_restarts=0)
    asked = job.num_processes
    if (asked is not None and asked < 1) or job.max_restarts < 0:
        raise UsageError("--num_processes must be 1 or more, and --max_restarts 0 or more.")
    if "LOCAL_RANK" in os.environ:
        _check_started(asked)
        return False
    if asked and not values.get("use_cpu"):
        _check_gpus(asked)
    several = asked is not None and asked > 1
    sharded = asked is not None and values.get("fsdp")
    if not (several or sharded or job.max_restarts):
        return False
    _launch(job, command)
    return True


def _check_started(asked: int | None) -> None:
    started = os.environ.get("WORLD_SIZE")
    if asked is not None and str(asked) not in (started, os.environ.get("LOCAL_WORLD_SIZE")):
        raise UsageError(f"--num_processes is {asked}, but the launcher started {started}. Drop one of the two.")


def _check_gpus(asked: int) -> None:
    gpus = torch.cuda.device_count()
    if 0 < gpus < asked:
        raise UsageError(f"--num_processes is {asked}, but {gpus} GPUs are visible. Each process needs its own.")


def _launch(job: Job, command: Sequence[str]) -> None:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    count = job.num_processes or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # 30 s may not do to save a large model.
    if job.max_restarts:
        # torchrun, which runs in this process, would keep one store over its restarts, with the dead ranks' addresses.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    here = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = [*here, f"--nproc-per-node={count}", f"--max-restarts={job.max_restarts}"]
    try:
        run(parse_args([*options, "--module", "--", "grpokit", *command]))
    except ChildFailedError as error:  # The process has printed its own message.
        code = error.get_first_failure()[1].exitcode
        raise SystemExit(code if code > 0 else 128 - code) from None
    except SignalException as error:
        raise SystemExit(128 + error.sigval) from None
