"""The README.md beside a trained model."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from peft import PeftModel
from transformers import Trainer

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

    @contextmanager
    def refreshed(self, trainer: Trainer, folder: str | None) -> Iterator[None]:
        """Write it after a save, in which PEFT writes its own, unless the folder had a README.md of the user's."""
        folder = folder or trainer.args.output_dir
        path = Path(folder or ".") / "README.md"
        header = path.read_text(errors="replace").partition("\n---")[0] if path.exists() else None
        yield
        if header is None or (header.startswith("---") and "generated_from_trainer" in header):
            self.write(trainer, folder)

    def write(self, trainer: Trainer, folder: str | None) -> None:
        if not trainer.args.should_save:
            return
        model: Any = trainer.model
        name = (
            self.model_name
            or (trainer.args.hub_model_id or Path(trainer.args.output_dir or ".").resolve().name).rpartition("/")[2]
        )
        base = model.config.name_or_path
        base = base if base and not os.path.isdir(base) else None  # A local path means nothing to a reader.
        data = ModelCardData(
            base_model=base,
            datasets=self.dataset_name,
            library_name="peft" if isinstance(model, PeftModel) else "transformers",
            pipeline_tag="text-generation",
            tags=[
                "generated_from_trainer",
                "grpo",
                "grpokit",
                *([self.tags] if isinstance(self.tags, str) else self.tags or ()),
            ],
        )
        rows = {"steps": trainer.state.global_step, **{name: getattr(trainer.args, name) for name in _SETTINGS}}
        for entry in trainer.state.log_history:
            rows |= {f"last {key}": f"{value:.4g}" for key, value in entry.items() if key in ("reward", "eval_reward")}
        table = "\n".join(f"| {key} | {value} |" for key, value in rows.items())
        origin = f" from [{base}](https://huggingface.co/{base})" if base else ""
        libraries = ", ".join(f"{library} {version(library)}" for library in ("transformers", "torch"))
        text = (
            f"# {name}\n\nTrained{origin} with grpokit, by [GRPO](https://arxiv.org/abs/2402.03300), on {libraries}.\n"
            f"`AutoModelForCausalLM.from_pretrained` loads it.\n\n| Training | |\n| --- | --- |\n{table}\n"
        )
        ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}").save(Path(folder or ".") / "README.md")
