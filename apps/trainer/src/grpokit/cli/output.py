"""The folder of a run: which it is, what it resumes from, and whether it is free."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from grpokit.checkpoint import folders
from grpokit.checkpoint.lock import LOCK_NAME, check_writable, lock_folder
from grpokit.checkpoint.resume import find_checkpoint
from grpokit.config import GRPOConfig
from grpokit.distributed.ranks import ranks_of
from grpokit.distributed.restarts import is_restart
from grpokit.errors import UsageError

_RUNS = Path("grpokit-output")
_FLAG = "--output_dir"
_NEW_RUN = str(_RUNS / "run-N")  # stands for the first free number


def with_output_dir(values: dict[str, object]) -> dict[str, object]:
    """The folder of the run being resumed, or else a new one, so that no earlier run is overwritten."""
    if "output_dir" in values:
        return values
    resume = _resume(values.get("resume_from_checkpoint"))
    if resume is True or resume == "auto":
        raise UsageError("--resume_from_checkpoint true or auto needs --output_dir, the folder of the run to continue.")
    if resume:
        return {**values, "output_dir": str(Path(resume).parent)}
    return {**values, "output_dir": _NEW_RUN}


@contextmanager
def claimed(args: GRPOConfig) -> Iterator[None]:
    """Lock the run's folder. If the command fails before it has written anything, no new folder is left."""
    with ExitStack() as stack:
        args.output_dir = str(ranks_of(args).on_main(lambda: _claim(Path(args.output_dir or "."), stack)))
        yield


def starting_point(args: GRPOConfig) -> Path | None:
    """The checkpoint to resume, if any. The trainer checks the folder too, but only once the model is loaded."""
    run = Path(args.output_dir or ".")
    check_writable(run, _FLAG)
    checkpoint = find_checkpoint(_resume(args.resume_from_checkpoint), args)
    folders.check_free(run, checkpoint, overwrite=args.overwrite_output_dir, prefix="--")
    return checkpoint


def _claim(run: Path, stack: ExitStack) -> Path:
    check_writable(run, _FLAG)
    is_numbered = run == Path(_NEW_RUN)
    for parent in reversed([parent for parent in run.parents if not parent.exists()]):
        stack.callback(_remove_if_empty, parent)
    is_new = is_numbered or not run.exists()
    if is_numbered:
        run = _next_run()
    stack.callback(lock_folder(run, _FLAG).release)
    if is_new:
        stack.callback(_remove_if_empty, run)
    return run


def _next_run() -> Path:
    """Of two commands that start together, only one can create a folder."""
    for number in count(1):
        folder = _RUNS / f"run-{number}"
        if is_restart(folder):
            break
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        if [path.name for path in folder.iterdir()] == [LOCK_NAME]:
            (folder / LOCK_NAME).unlink()
        folder.rmdir()


def _resume(value: object) -> str | bool | None:
    words: dict[str, str | bool] = {"true": True, "false": False, "auto": "auto"}
    if value is None:
        return None
    return words.get(str(value).lower(), str(value))
