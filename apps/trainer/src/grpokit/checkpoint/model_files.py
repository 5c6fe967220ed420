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
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments

from grpokit.checkpoint.placing import STAGING, placed_in
from grpokit.model.adapters import BASE_FOLDER, base_alone, changes_base
from grpokit.model.loading import Loaded
from grpokit.model.origin import stored_tensors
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
        self.keeps_base = False  # whether an adapter is saved with a copy of its base
        self._loaded, self._untouched = loaded.model, loaded.untouched
        self._judged: Model = None  # the model that `keeps_base` holds for
        self._processor, self._processor_files, self._run = processor, processor_files, run
        self._bases: set[Path] = set()  # those written so far
        self.names: list[str] = []  # of the files of the latest write

    def write(self, model: Model, folder: Path, tokenizer: Any, args: TrainingArguments) -> None:
        """Fill an empty folder. An adapter whose base exists nowhere else gets a copy of it, once for a whole run."""
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(model, PeftModel):
            home = folder.parent if folder.name == STAGING else self._run
            self._write_adapter(model, folder, home.resolve() / BASE_FOLDER, tokenizer)
        else:
            self.keeps_base, self._judged = False, None
            self._write_whole(model, folder)
        self._write_processing(folder, tokenizer)
        torch.save(args, folder / "training_args.bin")
        self.names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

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

    def _write_whole(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        saved = list(stored_tensors(folder))
        if skipped := self.origin.skipped_tensors(model, saved):
            _add_shard(folder, saved, skipped)

    def _write_adapter(self, model: Model, folder: Path, base_folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        if model is not self._judged:
            self.keeps_base, self._judged = self._needs_copy_of_base(model), model
        if self.keeps_base and not (base_folder in self._bases and base_folder.is_dir()):
            with placed_in(base_folder, replace=True) as staging, base_alone(model) as base:
                self._write_whole(base, staging)
                self._write_processing(staging, tokenizer)
            self._bases.add(base_folder)
            logger.warning("The adapter's base model is stored nowhere else, so it is saved as %s.", base_folder)
        model.save_pretrained(folder)
        (folder / "README.md").unlink(missing_ok=True)
        trained = model.active_adapters[0]
        if trained != "default":  # PEFT puts it in a subfolder, where no loader looks.
            for path in [path for path in folder.glob("adapter_*") if path.is_file()]:
                (folder / "default").mkdir(exist_ok=True)
                path.rename(folder / "default" / path.name)
            shutil.copytree(folder / trained, folder, dirs_exist_ok=True)
        for path in {folder / _ADAPTER_CONFIG, folder / trained / _ADAPTER_CONFIG}:
            if path.exists():
                config = json.loads(path.read_text()) | self._how_to_load(model, base_folder)
                path.write_text(json.dumps(config, indent=2))

    def _how_to_load(self, model: Model, base_folder: Path) -> dict[str, Any]:
        """Changes to the adapter's config."""
        changes: dict[str, Any] = {"base_model_name_or_path": self.origin.name, "revision": self.origin.revision}
        if self.keeps_base:
            changes = {"base_model_name_or_path": str(base_folder), "revision": None}
        if changes_base(model.active_peft_config):  # The saved base has been changed already.
            changes["init_lora_weights"] = True
        base = unwrap(model)
        kind = type(base)
        causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(base.config), None)
        if kind.__module__.startswith("transformers.") and kind is not causal:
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
