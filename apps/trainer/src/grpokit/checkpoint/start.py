"""How a saved model's run began. An adapter's own files do not say that its base was rounded or quantized."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from grpokit.model.identity import Identity
from grpokit.model.places import Model
from grpokit_models import unwrap

FILE_NAME = "grpokit_start.json"


@dataclass(frozen=True)
class Start:
    model: Identity
    dtype: str  # that the weights were loaded in
    quantization: dict[str, Any] | None  # a transformers quantization config


def save_start(folder: Path, model: Model, identity: Identity) -> None:
    base = unwrap(model)
    dtype, quantization = base.dtype, None
    if getattr(base, "is_quantized", False):
        # PEFT's prepare_model_for_kbit_training widens the other weights afterwards.
        dtype, quantization = base.config.dtype or dtype, base.config.quantization_config.to_dict()
    start = Start(identity, str(dtype).removeprefix("torch."), quantization)
    (folder / FILE_NAME).write_text(json.dumps(asdict(start), indent=2, default=str))


def load_start(folder: Path) -> Start | None:
    """None for what another trainer saved."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_text())
        return Start(Identity(**stored["model"]), stored["dtype"], stored["quantization"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Restore it, or copy it from a checkpoint.") from error
