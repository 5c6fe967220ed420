"""Find a checkpoint, check that this run can continue it, and carry the pipeline's state through it."""

import json
from pathlib import Path

from peft import PeftModel
from safetensors import safe_open

from grpokit.config import GRPOConfig
from grpokit.loading import Model
from grpokit.pipeline import Pipeline
from grpokit.schedule import Schedule
from grpokit.stored import load_state, save_state


def find_checkpoint(resume: str | Path | bool | None, args: GRPOConfig) -> Path | None:
    """The folder to resume from: the one named, or for True the newest in the output folder."""
    if not resume:
        return None
    if resume is True:
        folders = [path for path in Path(args.output_dir or ".").glob("checkpoint-*") if _step(path).isdecimal()]
        if not folders:
            raise ValueError(f"{args.output_dir!r} holds no checkpoint to resume. Set output_dir to the run's folder.")
        resume = max(folders, key=lambda path: int(_step(path)))
    if not (Path(resume) / "trainer_state.json").is_file():
        raise ValueError(
            f"resume_from_checkpoint={str(resume)!r} is not a whole checkpoint. "
            "Name a checkpoint-N folder, or pass true for the newest in output_dir."
        )
    return Path(resume)


def check_same_kind(folder: Path, adapter: bool, fix: str) -> None:
    """An adapter and a full model cannot resume each other, and in one folder `from_pretrained` would combine them."""
    has_adapter = (folder / "adapter_config.json").is_file()
    if adapter and not has_adapter and any(folder.glob("model*.safetensors")):
        raise ValueError(f"{folder} holds a full model, and this run trains an adapter. {fix}")
    if has_adapter and not adapter:
        raise ValueError(f"{folder} holds an adapter, and this run trains the full model. {fix}")


def save_pipeline(pipeline: Pipeline, schedule: Schedule, folder: Path, step: int) -> None:
    pipeline.entropy.save(folder)
    if reference := pipeline.reference:
        reference.save(folder, step)
    save_state(folder, schedule, reference.checksum if reference else None, pipeline.kept)


def load_pipeline(pipeline: Pipeline, schedule: Schedule, folder: Path) -> None:
    reference = pipeline.reference
    pipeline.kept = load_state(folder, schedule, reference.checksum if reference else None)
    pipeline.entropy.load(folder)
    if reference:
        reference.load(folder, json.loads((folder / "trainer_state.json").read_text())["global_step"])


def load_renamed_weights(model: Model, folder: Path) -> bool:
    """Load the weights if transformers saved them under other names, and say whether it did.

    It does for Mixtral, GPT-NeoX and others. Only `from_pretrained` converts them back; the Trainer would skip them.
    """
    if isinstance(model, PeftModel):
        return False
    saved: set[str] = set()
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            saved.update(tensors.keys())
    if saved <= model.state_dict().keys():
        return False
    loaded, report = type(model).from_pretrained(folder, dtype=model.dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{folder} lacks {missing[0]}, so it is another model's. Build the trainer as for its run.")
    model.load_state_dict(loaded.state_dict())
    return True


def _step(folder: Path) -> str:
    return folder.name.removeprefix("checkpoint-")
