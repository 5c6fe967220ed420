"""A run's checkpoint folders: each appears whole or not at all, and is checked against its manifest before use."""

import errno
import functools
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

logger = logging.getLogger("grpokit")

FORMAT = 1
MANIFEST = "grpokit_manifest.json"
STAGING, _TRASH = "_saving", "_removing"
_RESULTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "trainer_state.json",
)


class SaveError(OSError):
    """A save has failed. Its message says what was kept."""


def listed(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = (path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name))
    return dict(sorted((int(path.name.partition("-")[2]), path) for path in found if path.is_dir()))


def continues(run: Path, checkpoint: Path | None) -> bool:
    return checkpoint is not None and checkpoint.resolve().parent == run.resolve()


def check_free(
    run: Path, checkpoint: Path | None, *, overwrite: bool, own_model: bool = False, prefix: str = ""
) -> None:
    """Raise if a run from this checkpoint, or from none, would overwrite something. `prefix` makes settings flags."""
    if holds_other_config(run):
        raise ValueError(
            f"{prefix}output_dir holds a config.json of yours ({run / 'config.json'}), and a saved model needs that "
            "name. Choose another folder."
        )
    if overwrite or continues(run, checkpoint):
        return
    kept = list(listed(run).values())
    results = [] if own_model else [run / name for name in _RESULTS]
    if found := next((path for path in (*kept, *results) if path.exists()), None):
        resume = f" continue it with {prefix}resume_from_checkpoint=auto," if kept else ""
        raise ValueError(
            f"{prefix}output_dir already holds a run ({found}). Choose another folder,{resume} "
            f"or replace it with {prefix}overwrite_output_dir."
        )


def holds_other_config(folder: Path) -> bool:
    """Whether it has a config.json that is not a model's."""
    path = folder / "config.json"
    return path.exists() and not (
        path.is_file() and re.search(b'"(model_type|transformers_version)"', path.read_bytes())
    )


@contextmanager
def staged(run: Path, step: int) -> Iterator[Path]:
    """Give a folder to fill, then seal it, put it on the disk and move it into place."""
    staging, final = run / STAGING, run / f"checkpoint-{step}"
    folder = staging / final.name
    shutil.rmtree(staging, ignore_errors=True)
    try:
        folder.mkdir(parents=True)
        yield folder
        paths = sorted(folder.rglob("*"))
        files = {path.relative_to(folder).as_posix(): _describe(path) for path in paths if path.is_file()}
        (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": files}, indent=1))
        for path in (*paths, folder / MANIFEST, folder):
            flush(path)
        if final.exists():
            remove(final)
        folder.rename(final)
        flush(run)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove(folder: Path) -> None:
    """It loses its name first, so that a half-deleted checkpoint is never seen."""
    trash = folder.with_name(_TRASH)
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(folder.rename(trash), ignore_errors=True)


def remove_all(run: Path) -> None:
    for folder in listed(run).values():
        remove(folder)


def rotate(run: Path, step: int, limit: int | None, best: int | None) -> None:
    """Remove the oldest checkpoints beyond the limit, never the one of this step or the best."""
    older = {at: folder for at, folder in listed(run).items() if at < step}
    if limit is not None and limit > 0:
        spare = [folder for at, folder in older.items() if at != best]
        for folder in spare[: max(0, len(older) + 1 - limit)]:
            remove(folder)


def fault(folder: Path) -> str | None:
    """Why this is no whole checkpoint, or None. One of TRL's has no manifest, and is taken on trust."""
    if not (folder / "trainer_state.json").is_file():
        return "trainer_state.json is missing"
    if not (folder / MANIFEST).exists():
        return None
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        version = int(manifest["format"])
        files = dict(manifest["files"]) if version == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} is unreadable"
    if version != FORMAT:
        raise ValueError(f"{folder} has format {version}, and this grpokit reads format {FORMAT}. Upgrade grpokit.")
    for name, expected in files.items():
        try:
            if _describe(folder / name) != expected:
                return f"{name} has changed since it was written"
        except OSError:
            return f"{name} is missing or unreadable"
    return None


def find(resume: str | Path | bool | None, run: Path) -> Path | None:
    """The folder named, or for True and "auto" the newest whole one. With "auto", a run without any starts afresh."""
    if str(resume).lower() in ("true", "false"):  # as a flag gives it
        resume = str(resume).lower() == "true"
    if not resume:
        return None
    if resume is not True and resume != "auto":
        if reason := fault(folder := Path(resume)):
            raise ValueError(
                f"resume_from_checkpoint={str(resume)!r} is not a whole checkpoint: {reason}. Name a checkpoint-N "
                f"folder, or pass auto for the newest whole one. If you edited it on purpose, delete its {MANIFEST}."
            )
        return folder
    damaged: dict[Path, str] = {}
    for folder in reversed(listed(run).values()):
        if (reason := fault(folder)) is None:
            for other, reason in damaged.items():
                logger.warning("%s is damaged (%s), and is now %s.", other, reason, set_aside(other, "damaged").name)
            return folder
        damaged[folder] = reason
    if damaged:
        reasons = "; ".join(f"{folder.name}: {reason}" for folder, reason in damaged.items())
        raise ValueError(f"No checkpoint in {run} is whole ({reasons}). Restore one, or start in another output_dir.")
    if resume is True:
        raise ValueError(f"{str(run)!r} holds no checkpoint to resume. Set output_dir to the run's folder.")
    return None


def set_aside(folder: Path, label: str) -> Path:
    names = (folder.with_name(f"_{label}-{folder.name}{f'.{n}' if n else ''}") for n in count())
    return folder.rename(next(name for name in names if not name.exists()))


def describe_bytes(content: bytes) -> dict[str, int]:
    """A file's entry in the manifest."""
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


def _describe(path: Path) -> dict[str, int]:
    status = path.stat()
    return {"bytes": status.st_size, "crc32": _checksum(path.resolve(), status.st_size, status.st_ctime_ns)}


@functools.lru_cache(maxsize=256)
def _checksum(path: Path, size: int, changed: int) -> int:
    """Cached, as the command looks at a checkpoint before the trainer does."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def flush(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)
