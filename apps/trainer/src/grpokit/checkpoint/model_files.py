"""Write a model so that stock transformers and PEFT load the trained policy, with all that the given model had."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments

from grpokit.checkpoint.adapter_names import add_copies, other_paths, targets_in_both
from grpokit.checkpoint.placing import STAGING, holds_model, placed_in
from grpokit.checkpoint.start import save_start
from grpokit.model.adapters import BASE_FOLDER, base_alone, changes_base, check_unmerged, has_adapter_layers
from grpokit.model.loading import Loaded
from grpokit.model.multimodal import causal_class
from grpokit.model.origin import Origin, stored_tensors
from grpokit.model.places import Model
from grpokit_models import unwrap

logger = logging.getLogger("grpokit")

_WEIGHTS, _INDEX, _SKIPPED = "model.safetensors", "model.safetensors.index.json", "model-carried.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"


class ModelWriter:
    """Sharded weights must be gathered while it writes."""

    def __init__(
        self, loaded: Loaded, processor: ProcessorMixin | None, processor_files: Mapping[str, bytes], run: Path
    ) -> None:
        self.origin = loaded.origin
        self.own_base: Path | None = None  # of the latest write: an adapter's base that exists nowhere else
        self._loaded, self._untouched = loaded.model, loaded.untouched
        self._identity = loaded.identity
        self._processor, self._processor_files, self._run = processor, processor_files, run
        self._bases: dict[tuple[Model, Path], Path | None] = {}  # by model and by the folder that a copy would go to

    def write(
        self, model: Model, folder: Path, tokenizer: Any, args: TrainingArguments, state_dict: Any = None
    ) -> None:
        """Fill an empty folder. An adapter whose base exists nowhere else gets a copy of it, once for a whole run."""
        folder.mkdir(parents=True, exist_ok=True)
        # `merge_and_unload` leaves a PeftModel without an adapter, around the merged model.
        if isinstance(model, PeftModel) and has_adapter_layers(model):
            home = folder.parent if folder.name == STAGING else self._run
            copy = self._copy_of_base(model, home.resolve(), tokenizer)
            self._write_adapter(model, folder, copy, state_dict)
            self.own_base = copy
            if copy is None and self.origin.folder and self.origin.folder.name.startswith(BASE_FOLDER):
                self.own_base = self.origin.folder
        else:
            self._write_whole(unwrap(model), folder, state_dict)
            self.own_base = None
        self._write_processing(folder, tokenizer)
        save_start(folder, model, self._identity)
        torch.save(args, folder / "training_args.bin")

    def _copy_of_base(self, model: PeftModel, home: Path, tokenizer: PreTrainedTokenizerBase) -> Path | None:
        """None if it needs none. An earlier copy of another base stays, as older checkpoints may name it."""
        if (model, home) not in self._bases:
            self._bases[model, home] = self._place_for_base(model, home) if self._needs_copy_of_base(model) else None
        copy = self._bases[model, home]
        if copy is not None and not holds_model(copy):
            with placed_in(copy, replace=True) as staging, base_alone(model) as base:
                self._write_whole(base, staging)
                self._write_processing(staging, tokenizer)
            logger.warning("The adapter's base model is stored nowhere else, so it is saved as %s.", copy)
        return copy

    def _place_for_base(self, model: PeftModel, home: Path) -> Path:
        check_unmerged(model)
        place, number = home / BASE_FOLDER, 1
        with base_alone(model) as base:
            while holds_model(place) and not Origin(str(place), {}).holds(base):
                number += 1
                place = home / f"{BASE_FOLDER}-{number}"
        return place

    def _needs_copy_of_base(self, model: PeftModel) -> bool:
        """Whether the adapter's base is not, or may not stay, what its name gives. Merging an adapter does that."""
        folder = self.origin.folder
        rotated = folder is not None and folder.parent == self._run.resolve() and folder.name.startswith("checkpoint-")
        if rotated or self.origin.subfolder or changes_base(model.active_peft_config):
            return True
        if self._untouched and model is self._loaded:
            return False
        with base_alone(model) as base:
            return not self.origin.holds(base)

    def _write_whole(self, model: Any, folder: Path, state_dict: Any = None) -> None:
        model.save_pretrained(folder, state_dict=state_dict)
        saved = list(stored_tensors(folder))
        if skipped := self.origin.skipped_tensors(model, saved):
            _add_shard(folder, saved, skipped)

    def _write_adapter(self, model: Model, folder: Path, base_copy: Path | None, state_dict: Any) -> None:
        model.save_pretrained(folder, state_dict=state_dict)
        if paths := other_paths(unwrap(model), None if base_copy else self.origin.folder):
            for file in list(folder.rglob("adapter_model.safetensors")):
                add_copies(file, paths)
        (folder / "README.md").unlink(missing_ok=True)
        trained = model.active_adapters[0]
        if trained != "default":  # PEFT puts it in a subfolder, where no loader looks.
            for path in [path for path in folder.glob("adapter_*") if path.is_file()]:
                (folder / "default").mkdir(exist_ok=True)
                path.rename(folder / "default" / path.name)
            shutil.copytree(folder / trained, folder, dirs_exist_ok=True)
        for path in {folder / _ADAPTER_CONFIG, folder / trained / _ADAPTER_CONFIG}:
            if path.exists():
                config = json.loads(path.read_text()) | self._how_to_load(model, base_copy)
                if paths and isinstance(targets := config.get("target_modules"), list) and targets:
                    config["target_modules"] = targets_in_both(unwrap(model), targets, paths)
                path.write_text(json.dumps(config, indent=2))

    def _how_to_load(self, model: Model, base_copy: Path | None) -> dict[str, Any]:
        """Changes to the adapter's config."""
        changes: dict[str, Any] = {"base_model_name_or_path": self.origin.name, "revision": self.origin.revision}
        if base_copy:
            changes = {"base_model_name_or_path": str(base_copy), "revision": None}
        if changes_base(model.active_peft_config):  # The saved base has been changed already.
            changes["init_lora_weights"] = True
        base = unwrap(model)
        kind = type(base)
        if kind.__module__.startswith("transformers.") and kind is not causal_class(base.config):
            # With a task, PEFT's auto classes would build the language model alone, whose layers have other names.
            changes["task_type"] = None
            changes["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        return changes

    def _write_processing(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        if self._processor is not None:
            self._processor.save_pretrained(folder)
        else:
            for name, content in self._processor_files.items():
                (folder / name).write_bytes(content)
        tokenizer.save_pretrained(folder)
        legacy = folder / "chat_template.json"  # A processor prefers it to the tokenizer's file.
        if legacy.exists() and isinstance(tokenizer.chat_template, str):
            legacy.write_text(json.dumps({"chat_template": tokenizer.chat_template}))


def _add_shard(folder: Path, saved: list[str], tensors: dict[str, torch.Tensor]) -> None:
    index: dict[str, Any]
    if (folder / _WEIGHTS).exists():  # Loaders read a file of that name alone.
        first = (folder / _WEIGHTS).rename(folder / "model-00001-of-00001.safetensors")
        index = {"metadata": {"total_size": first.stat().st_size}, "weight_map": dict.fromkeys(saved, first.name)}
    else:
        index = json.loads((folder / _INDEX).read_text())
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / _SKIPPED, {"format": "pt"})
    index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
    index["weight_map"] |= dict.fromkeys(tensors, _SKIPPED)
    (folder / _INDEX).write_text(json.dumps(index, indent=2))
