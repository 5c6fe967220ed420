"""The files that a model was loaded from: what saving must carry over, and whether they still describe the model."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

StoredTensors = dict[str, Callable[[], Tensor]]  # each is read when it is called


class Origin:
    """It holds the weight files open, so they may be moved or replaced during the run."""

    def __init__(self, name: str, hub_options: Mapping[str, Any]) -> None:
        self.name, self.revision = name, hub_options.get("revision")
        self.subfolder = hub_options.get("subfolder") or ""
        self.folder = self._local_folder(hub_options.get("cache_dir"))
        self._tensors: StoredTensors = {}
        self._architectures: list[str] = []
        if self.folder is not None:
            # A model that is passed in may have outlived its files, and torch's oldest format cannot be mapped.
            with suppress(OSError, RuntimeError, ValueError, SafetensorError):
                self._architectures = json.loads((self.folder / "config.json").read_bytes()).get("architectures") or []
                self._tensors = stored_tensors(self.folder)

    def skipped_tensors(self, model: Any, saved: Collection[str]) -> dict[str, Tensor]:
        """The stored tensors that transformers does not load, such as a multi-token head. `saved` names the others."""
        if type(model).__name__ not in self._architectures:
            return {}
        patterns = model._keys_to_ignore_on_load_unexpected or ()
        own_roots = {_root(name) for name in (*saved, *model.state_dict())}
        same_names = all(name in self._tensors for name in saved)
        prefix = f"{model.base_model_prefix}."
        # A pattern may also match one of the model's own tensors, stored with or without its prefix.
        own = {name.removeprefix(prefix) for name in (*saved, *model.state_dict())}
        return {
            name: read()
            for name, read in self._tensors.items()
            if name.removeprefix(prefix) not in own
            and (any(re.search(pattern, name) for pattern in patterns) or (same_names and _root(name) not in own_roots))
        }

    def tensors_under(self, prefix: str) -> dict[str, Tensor]:
        return {name: read() for name, read in self._tensors.items() if name.startswith(prefix)}

    def holds(self, model: Any) -> bool:
        """Whether loading the origin again gives this model's frozen weights."""
        frozen = [(name, weight) for name, weight in model.named_parameters() if not weight.requires_grad]
        for _, layer in groupby(frozen, key=lambda item: _layer_of(item[0])):  # Converting makes copies.
            for name, weight in _as_stored(model, dict(layer)).items():
                read = self._tensors.get(name) or self._tensors.get(name.removeprefix(f"{model.base_model_prefix}."))
                if read is None or not _loads_as(read(), weight):
                    return False
        return bool(self._tensors)

    def _local_folder(self, cache_dir: str | None) -> Path | None:
        if os.path.isdir(self.name):
            return Path(self.name, self.subfolder).resolve()
        with suppress(ValueError):  # no Hub id
            config = Path(self.subfolder, "config.json").as_posix()
            found = self.name and try_to_load_from_cache(self.name, config, cache_dir, self.revision)
            if found and isinstance(found, str):
                return Path(found).parent
        return None


def stored_tensors(folder: Path) -> StoredTensors:
    """The tensors of the model in a folder, by name."""
    tensors: StoredTensors = {}
    for path in _weight_files(folder):
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            tensors |= {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118 - no dict
        else:
            tensors |= {name: tensor.detach for name, tensor in torch.load(path, "cpu", mmap=True).items()}
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / file for file in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return []


def _root(name: str) -> str:
    return name.partition(".")[0]


def _layer_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else ""


def _as_stored(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    try:
        return revert_weight_conversion(model, weights)
    except (NotImplementedError, ValueError):  # Some quantizers' conversions have no inverse.
        return weights


def _loads_as(stored: Tensor, weight: Any) -> bool:
    if stored.is_floating_point() and getattr(weight, "quant_state", None) is not None:
        return _quantizes_to_4_bits(stored, weight)
    if stored.is_floating_point() and weight.dtype == torch.int8:
        from bitsandbytes.functional import int8_vectorwise_quant

        candidates = (stored.to(weight.device, dtype).half() for dtype in (torch.float16, torch.bfloat16))
        return any(torch.equal(int8_vectorwise_quant(values)[0], weight.data) for values in candidates)
    stored = stored.to(weight.device)
    # The model may have been loaded in half precision, and widened since.
    dtypes = (weight.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(stored.to(dtype).to(weight.dtype), weight) for dtype in dtypes)


def _quantizes_to_4_bits(stored: Tensor, weight: Any) -> bool:
    from bitsandbytes.functional import quantize_4bit

    state = weight.quant_state
    options = {"blocksize": state.blocksize, "quant_type": state.quant_type}
    packed, _ = quantize_4bit(stored.to(weight.device, state.dtype), **options)
    return torch.equal(packed.flatten(), weight.data.view(torch.uint8).flatten())
