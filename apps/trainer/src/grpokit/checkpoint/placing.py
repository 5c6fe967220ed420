"""Put a model's files into a folder that may hold others: only once all are written, and destroying none unasked."""

import filecmp
import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from grpokit.checkpoint.folders import flush

logger = logging.getLogger("grpokit")

STAGING = "_saving-model"
_WHOLE = re.compile(r"config\.json|(model|pytorch_model)(-\d+-of-\d+|-carried)?\.(safetensors|bin)(\.index\.json)?")
_ADAPTER = re.compile(r"adapter_(config\.json|model\.(safetensors|bin))")


def holds_model(folder: Path) -> bool:
    return any(path.name != "config.json" for path in _matching(folder, _WHOLE) + _matching(folder, _ADAPTER))


@contextmanager
def placed_in(folder: Path, *, replace: bool) -> Iterator[Path]:
    """Give an empty folder to fill. With `replace`, the new model takes the place of one of the same kind."""
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        yield staging
        new = {folder / path.relative_to(staging): path for path in staging.rglob("*") if path.is_file()}
        for path in new.values():
            flush(path)
        kind, other = (_ADAPTER, _WHOLE) if _matching(staging, _ADAPTER) else (_WHOLE, _ADAPTER)
        # `from_pretrained` would combine the new files with an older shard, or with a model of the other kind.
        stale = [path for path in _matching(folder, kind) if path not in new]
        changed = [path for path in new if not replace and path.exists() and not filecmp.cmp(path, new[path], False)]
        in_the_way = [] if _is_base_of_adapter(folder, staging) else _matching(folder, other)
        set_aside(folder, {*in_the_way, *changed, *([] if replace else stale)})
        for target, path in new.items():
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        for path in stale:
            path.unlink(missing_ok=True)
        flush(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def file_names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def set_aside(folder: Path, paths: Iterable[Path]) -> None:
    names = sorted(path.relative_to(folder) for path in paths)
    if not names:
        return
    shelves = (folder / f"_replaced-{number}" for number in count(1))
    shelf = next(path for path in shelves if not path.exists())
    for name in names:
        (shelf / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(shelf / name)
    logger.warning("These files were not this run's, and are now in %s: %s.", shelf, ", ".join(map(str, names)))


def _is_base_of_adapter(folder: Path, staging: Path) -> bool:
    config = staging / "adapter_config.json"
    base = config.exists() and json.loads(config.read_text()).get("base_model_name_or_path")
    return isinstance(base, str) and base != "" and Path(base).resolve() == folder.resolve()


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.glob("*") if pattern.fullmatch(path.name)]
