"""Upload a model to the Hub. Only named files go, because a run's folder may hold prompts, data and secrets."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from grpokit.checkpoint import folders
from grpokit.checkpoint.state import FILE_NAME

Files = Mapping[str, Path | bytes]  # by their path in the repository

_PUBLIC = ("LICENSE", "trainer_state.json", "all_results.json", "train_results.json", "eval_results.json")
_OF_A_MODEL = re.compile(
    r"(adapter_|pytorch_)?model.*\.(safetensors|bin)(\.index\.json)?|chat_template\.(jinja|json)|merges\.txt"
    r"|((adapter|generation|tokenizer|(video_)?preprocessor|processor)_)?config\.json|tokenizer\.(json|model)"
    r"|(vocab|special_tokens_map|added_tokens)\.(json|txt)"
)


def public_files(run: Path, *, tensorboard: bool) -> Files:
    """Those in the run's folder that go with its model."""
    patterns = [*_PUBLIC, "runs/*/events.out.tfevents.*"] if tensorboard else _PUBLIC
    paths = [path for pattern in patterns for path in run.glob(pattern) if path.is_file()]
    return {path.relative_to(run).as_posix(): path for path in paths}


def usual_model_files(folder: Path) -> list[str]:
    """For a model that a subclass's `save_model` wrote by itself."""
    return [path.name for path in folder.iterdir() if path.is_file() and _OF_A_MODEL.fullmatch(path.name)]


def base_files(base: Path) -> Files:
    """An adapter's own base goes to the top of the repository, as an adapter's config cannot name a subfolder."""
    return {path.name: path for path in base.iterdir() if path.is_file()}


def model_files(folder: Path, names: Iterable[str], base: str | None) -> Files:
    """With `base`, an adapter names that as its base model."""
    files: dict[str, Path | bytes] = {name: folder / name for name in names}
    for name in files:
        if base and Path(name).name == "adapter_config.json":
            files[name] = _changed(folder / name, base_model_name_or_path=base)
    return files


def checkpoint_files(folder: Path, base: str | None) -> Files:
    """Without the rollout that later steps train on, which holds prompts. A run resumed from it samples a new one."""
    manifest = json.loads((folder / folders.MANIFEST).read_text())
    files = {**model_files(folder, manifest["files"], base), FILE_NAME: _changed(folder / FILE_NAME, rollout=None)}
    for name, content in files.items():
        if isinstance(content, bytes):
            manifest["files"][name] = folders.describe_bytes(content)
    return files | {folders.MANIFEST: json.dumps(manifest, indent=1).encode()}


def _changed(path: Path, **changes: object) -> bytes:
    return json.dumps(json.loads(path.read_text()) | changes).encode()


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
