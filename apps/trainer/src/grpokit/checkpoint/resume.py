"""Find a checkpoint, check that this run can continue it, and carry the pipeline's state through it."""

import json
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import safe_open

from grpokit.checkpoint import folders
from grpokit.checkpoint.recipe import differences
from grpokit.checkpoint.state import load_state, save_state
from grpokit.config import GRPOConfig
from grpokit.data.schedule import Schedule
from grpokit.distributed import optimizer_state
from grpokit.distributed.ranks import ranks_of
from grpokit.distributed.restarts import is_restart
from grpokit.model.places import Model
from grpokit.step import Pipeline


def find_checkpoint(resume: str | Path | bool | None, args: GRPOConfig) -> Path | None:
    run, ranks = Path(args.output_dir or "."), ranks_of(args)
    if any(ranks.gather(is_restart(run))):  # It goes on from where it got to, whatever it first started from.
        return ranks.on_main(lambda: folders.find("auto", run) or folders.find(resume, run))
    return ranks.on_main(lambda: folders.find(resume, run))


def step_of(checkpoint: Path) -> int:
    return int(json.loads((checkpoint / "trainer_state.json").read_text())["global_step"])


def check_same_kind(folder: Path, adapter: bool, fix: str) -> None:
    """An adapter and a full model cannot resume each other, and in one folder `from_pretrained` would combine them."""
    has_adapter = (folder / "adapter_config.json").is_file()
    if adapter and not has_adapter and any(folder.glob("model*.safetensors")):
        raise ValueError(f"{folder} holds a full model, and this run trains an adapter. {fix}")
    if has_adapter and not adapter:
        raise ValueError(f"{folder} holds an adapter, and this run trains the full model. {fix}")


def save_pipeline(pipeline: Pipeline, schedule: Schedule, recipe: dict[str, Any], folder: Path, step: int) -> None:
    reference, writes = pipeline.updater.reference, pipeline.updater.ranks.is_main
    if reference:
        reference.save(folder, step, writes)
    if writes:
        pipeline.updater.entropy.save(folder)
        save_state(folder, schedule, recipe, reference.checksum if reference else None, pipeline.progress)


def load_pipeline(pipeline: Pipeline, schedule: Schedule, recipe: dict[str, Any], folder: Path) -> list[str]:
    """Returns the reasons why the resumed run will differ from an unbroken one."""
    reference = pipeline.updater.reference
    pipeline.progress, saved = load_state(folder, schedule, reference.checksum if reference else None)
    pipeline.updater.entropy.load(folder)
    if reference:
        reference.load(folder, step_of(folder))
    changes = differences(saved, recipe)
    return changes if optimizer_state.exists(folder) else [*changes, "it holds no optimizer state"]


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
