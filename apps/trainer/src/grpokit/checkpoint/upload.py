"""Upload a model to the Hub. Only named files go, because a run's folder may hold prompts, data and secrets."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from grpokit.checkpoint import folders
from grpokit.checkpoint.state import FILE_NAME
from grpokit.model.adapters import BASE_FOLDER

Files = Mapping[str, Path | bytes]  # by their path in the repository

_PUBLIC = ("LICENSE", "trainer_state.json", "all_results.json", "train_results.json", "eval_results.json")


def public_files(run: Path, *, base: bool, tensorboard: bool) -> Files:
    """Those in the run's folder that go with its model."""
    patterns = list(_PUBLIC)
    if base:
        patterns.append(f"{BASE_FOLDER}/**/*")
    if tensorboard:
        patterns.append("runs/*/events.out.tfevents.*")
    paths = [path for pattern in patterns for path in run.glob(pattern) if path.is_file()]
    return {path.relative_to(run).as_posix(): path for path in paths}


def checkpoint_files(folder: Path) -> Files:
    """Without the rollout that later steps train on, which holds prompts. A run resumed from it samples a new one."""
    manifest = json.loads((folder / folders.MANIFEST).read_text())
    state = json.dumps(json.loads((folder / FILE_NAME).read_text()) | {"rollout": None}).encode()
    files: dict[str, Path | bytes] = {name: folder / name for name in manifest["files"]}
    manifest["files"][FILE_NAME] = folders.describe_bytes(state)
    return files | {FILE_NAME: state, folders.MANIFEST: json.dumps(manifest, indent=1).encode()}


def upload(files: Files, run: Path, *, blocking: bool, **options: Any) -> Any:
    """The options are those of `upload_folder`. It reads links to the files, so that training may remove them."""
    mirror = Path(tempfile.mkdtemp(prefix="_uploading-", dir=run))
    try:
        for name, content in files.items():
            (mirror / name).parent.mkdir(parents=True, exist_ok=True)
            _put(content, mirror / name)
        result = HfApi().upload_folder(folder_path=mirror, run_as_future=not blocking, **options)  # type: ignore[call-overload]
    except BaseException:
        shutil.rmtree(mirror, ignore_errors=True)
        raise
    if blocking:
        shutil.rmtree(mirror, ignore_errors=True)
    else:
        result.add_done_callback(lambda _: shutil.rmtree(mirror, ignore_errors=True))
    return result


def _put(content: Path | bytes, target: Path) -> None:
    if isinstance(content, bytes):
        target.write_bytes(content)
        return
    try:
        os.link(content, target)
    except OSError:  # Not every file system has links.
        shutil.copyfile(content, target)
