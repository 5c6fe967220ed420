"""The folder of a run: which it is, what it resumes from, and whether it is free."""

from itertools import count
from pathlib import Path
from typing import Any

from grpokit.checkpoint import folders
from grpokit.checkpoint.resume import find_checkpoint
from grpokit.cli.errors import UsageError
from grpokit.config import GRPOConfig
from grpokit.distributed.restarts import is_restart


def with_output_dir(values: dict[str, Any]) -> dict[str, Any]:
    if "output_dir" in values:
        return values
    return {**values, "output_dir": str(_output_folder(_resume(values.get("resume_from_checkpoint"))))}


def starting_point(args: GRPOConfig) -> Path | None:
    """The checkpoint to resume, if any. Raises if the run would overwrite another."""
    checkpoint = find_checkpoint(_resume(args.resume_from_checkpoint), args)
    if not args.overwrite_output_dir:  # The trainer checks this too, but only once the model is loaded.
        folders.check_free(Path(args.output_dir or "."), checkpoint, prefix="--")
    return checkpoint


def _output_folder(resume: str | bool | None) -> Path:
    """The folder of the run being resumed, or else a new one, so that no earlier run is overwritten."""
    if resume is True or resume == "auto":
        raise UsageError("--resume_from_checkpoint true or auto needs --output_dir, the folder of the run to continue.")
    if resume:
        return Path(resume).parent
    folders = (Path("grpokit-output") / f"run-{number}" for number in count(1))
    return next(folder for folder in folders if not folder.exists() or is_restart(folder))


def _resume(value: str | None) -> str | bool | None:
    words: dict[str, str | bool] = {"true": True, "false": False, "auto": "auto"}
    return words.get(str(value).lower(), value)
