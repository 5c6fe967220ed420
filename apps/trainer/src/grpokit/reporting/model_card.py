"""The README.md beside a trained model."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from peft import PeftModel
from transformers import Trainer

from grpokit.checkpoint.placing import set_aside
from grpokit.model.multimodal import auto_class
from grpokit.model.places import Model

NAME = "README.md"
_SEAL = "<!-- Each save writes this card anew, until you edit it. "
_SETTINGS = (
    "loss_type",
    "importance_sampling_level",
    "beta",
    "learning_rate",
    "num_generations",
    "generation_batch_size",
    "max_completion_length",
    "temperature",
    "seed",
)


@dataclass(frozen=True)
class Card:
    model_name: str | None = None
    dataset_name: str | None = None
    tags: str | Sequence[str] | None = None

    def updated(self, **given: Any) -> "Card":
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    def write(self, trainer: Trainer, folder: Path) -> None:
        if is_users(folder / NAME):
            set_aside(folder, [folder / NAME])
        (folder / NAME).write_bytes(self.text(trainer).encode())

    def refresh(self, trainer: Trainer, folder: Path) -> None:
        """Write the card, unless the folder has a README.md of the user's."""
        if not is_users(folder / NAME):
            with suppress(OSError):  # The model is saved by now, and that is what counts.
                self.write(trainer, folder)

    def text(self, trainer: Trainer) -> str:
        model: Model = trainer.model
        repository = trainer.args.hub_model_id or Path(trainer.args.output_dir or ".").resolve().name
        name = self.model_name or repository.rpartition("/")[2]
        base = model.config.name_or_path
        if not base or os.path.isdir(base):  # A local path means nothing to a reader.
            base = None
        tags = self.tags or []
        if isinstance(self.tags, str):
            tags = [self.tags]
        data = ModelCardData(
            base_model=base,
            datasets=self.dataset_name,
            library_name="peft" if isinstance(model, PeftModel) else "transformers",
            pipeline_tag="text-generation",
            tags=["generated_from_trainer", "grpo", "grpokit", *tags, *(getattr(model, "model_tags", None) or ())],
        )
        rows = {"steps": trainer.state.global_step, **{name: getattr(trainer.args, name) for name in _SETTINGS}}
        for entry in trainer.state.log_history:
            rows |= {f"last {key}": f"{value:.4g}" for key, value in entry.items() if key in ("reward", "eval_reward")}
        table = "\n".join(f"| {key} | {value} |" for key, value in rows.items())
        origin = f" from [{base}](https://huggingface.co/{base})" if base else ""
        libraries = ", ".join(f"{library} {version(library)}" for library in ("transformers", "torch"))
        text = (
            f"# {name}\n\nTrained{origin} with grpokit, by [GRPO](https://arxiv.org/abs/2402.03300), on {libraries}.\n"
            f"{_how_to_load(model)}\n\n| Training | |\n| --- | --- |\n{table}\n"
        )
        card = f"---\n{data.to_yaml()}\n---\n\n{text}\n"
        return f"{card}{_SEAL}{zlib.crc32(card.encode())} -->\n"


def is_users(readme: Path) -> bool:
    if not readme.exists():
        return False
    content = readme.read_bytes()
    card, seal, rest = content.partition(_SEAL.encode())
    if seal:
        return rest != f"{zlib.crc32(card)} -->\n".encode()
    header = content.partition(b"\n---")[0]
    return not (header.startswith(b"---") and b"generated_from_trainer" in header)


def _how_to_load(model: Model) -> str:
    if not isinstance(model, PeftModel):
        return f"`{_loader(model)}.from_pretrained` loads it."
    return (
        f"It is an adapter. Load the base model that `adapter_config.json` names with "
        f"`{_loader(model)}.from_pretrained`, and the adapter onto it with `PeftModel.from_pretrained`."
    )


def _loader(model: Model) -> str:
    return str(getattr(auto_class(model.config), "__name__", "AutoModelForCausalLM"))
