"""Write the plain model: weights under the names that they were published with, config, tokenizer and processor."""

import copy
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from grpokit.export.blocks import merged_parts
from grpokit.export.source import Source
from grpokit.model.multimodal import PROCESSOR_FILES, is_multimodal
from grpokit.model.places import Model, processor_files
from grpokit.model.tokenizer import load_tokenizer, stop_token_ids
from grpokit_models import unwrap

SHARD_BYTES = 2**30  # A shard ends with the first tensor beyond this.


def write_model(source: Source, folder: Path, dtype: torch.dtype) -> None:
    model = unwrap(source.loaded.model)
    if getattr(model, "is_quantized", False):  # Its conversions and its config describe the packed weights.
        model.hf_quantizer.remove_quantization_config(model)
        model._weight_conversions = None  # transformers 5.17 would keep them.
    tokenizer = load_tokenizer(str(source.folder), source.args, None)
    tokenizer.save_pretrained(folder)
    if is_multimodal(model.config):
        _write_processor(source, folder)

    config = copy.deepcopy(model.config)
    _write_shards(_tensors(source, config, dtype), folder)
    config.architectures = [type(model).__name__]
    _set_everywhere(config, "dtype", dtype)
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    for shard in folder.glob("*.safetensors"):  # They are created private, and a server may run as another user.
        shutil.copymode(folder / "config.json", shard)

    generation = copy.deepcopy(model.generation_config)
    generation.eos_token_id = stop_token_ids(model, tokenizer) or None  # A server must stop where training did.
    generation.to_json_file(folder / "generation_config.json")


def _write_processor(source: Source, folder: Path) -> None:
    files = processor_files(str(source.folder), source.args)
    files |= {name: path.read_bytes() for name in PROCESSOR_FILES if (path := source.folder / name).is_file()}
    files.pop("chat_template.json", None)  # A processor would prefer it to the tokenizer's, which training used.
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _tensors(source: Source, config: Model, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """If the adapter has told tied weights apart, this unties them in `config`."""
    model = unwrap(source.loaded.model)
    written: list[str] = []
    for part in merged_parts(model):
        ties = {twin: name for twin, name in model.all_tied_weights_keys.items() if twin in part and name in part}
        if all(torch.equal(part[twin], part[name]) for twin, name in ties.items()):
            part = {name: tensor for name, tensor in part.items() if name not in ties}
        else:
            _set_everywhere(config, "tie_word_embeddings", False)
        part = {name: _cast(model, name, tensor, dtype) for name, tensor in part.items()}
        for name, tensor in revert_weight_conversion(model, part).items():
            written.append(name)
            yield name, tensor
    yield from source.loaded.origin.skipped_tensors(model, written).items()


def _cast(model: Model, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    delicate = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        delicate += model._keep_in_fp32_modules or ()
    cast = tensor if any(re.search(pattern, name) for pattern in delicate) else tensor.to(dtype)
    if not cast.isfinite().all():
        if tensor.isfinite().all():
            raise ValueError(f"{name} has values beyond the range of {dtype}. Choose another --dtype.")
        if tensor.isnan().any():
            raise ValueError(f"{name} holds NaN, so the training diverged. Export an earlier checkpoint.")
    return cast


def _set_everywhere(config: Model, name: str, value: object) -> None:
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if hasattr(part, name):
            setattr(part, name, value)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    shards: list[list[str]] = []
    total = 0
    for shard in _in_shards(tensors):
        save_file(shard, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
        if size > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard
