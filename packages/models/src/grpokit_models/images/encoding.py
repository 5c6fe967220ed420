"""Run a model's own code on images, up to where it calls its language model.

That is the one place at which all families and releases agree. Shapes: T tokens of the text, N of them from images, and
W the hidden size.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grpokit_models.images.processed import TOKEN_TYPES, Images
from grpokit_models.spec import ImageParts


class Encoded(NamedTuple):
    embeds: Tensor  # [N, W]
    deep: tuple[Tensor, ...]  # [N, W] each, which the first layers add to their results
    offsets: Tensor | None  # [3, T]: from each token's index to its position in time, height and width


class _Arrival(BaseException):
    """It carries the language model's arguments out of the wrapper."""


def image_places(model: Any, images: Images) -> Tensor:
    """[N], on the host."""
    return (torch.tensor(images.token_ids, device="cpu") == model.config.image_token_id).nonzero()[:, 0]


def tower_modules(model: Any) -> list[nn.Module]:
    """Those outside the language model and its head."""
    text = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return [module for module in model.base_model.modules() if module not in text]


def is_tower_frozen(model: Any) -> bool:
    """An adapter counts as trained, since switching it off also stops its gradient."""
    modules = tower_modules(model)
    adapted = any(type(module).__module__.startswith("peft.") for module in modules)
    return not adapted and not any(weight.requires_grad for module in modules for weight in module.parameters(False))


def encode(model: Any, parts: ImageParts, images: Images, frozen: bool) -> Encoded:
    """Always by itself, so that its rounding never depends on a batch. A frozen tower runs once."""
    device = model.device.type
    if frozen:
        key = id(model), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        if key not in images.memo:
            with torch.no_grad():
                images.memo[key] = _encode(model, parts, images)
        return images.memo[key]
    if torch.is_grad_enabled():  # A tower's activations can outweigh the language model's.
        return Encoded(*checkpoint(partial(_encode, model, parts, images), use_reentrant=False))
    return _encode(model, parts, images)


def _encode(model: Any, parts: ImageParts, images: Images) -> Encoded:
    device = model.device
    inputs: dict[str, Any] = {name: tensor.to(device) for name, tensor in images.tensors.items()}
    if not parts.spatial_positions:  # Then token types only shape masks, which nothing here reads.
        inputs = {name: tensor for name, tensor in inputs.items() if name not in TOKEN_TYPES}
    given = _language_inputs(model, input_ids=torch.tensor([images.token_ids], device=device), **inputs)
    offsets = None
    if parts.spatial_positions:
        offsets = given["position_ids"][-3:, 0] - torch.arange(len(images.token_ids), device=device)
    embeds = given["inputs_embeds"][0].index_select(0, image_places(model, images).to(device))
    return Encoded(embeds, tuple(given.get("deepstack_visual_embeds") or ()), offsets)


def _language_inputs(model: Any, **inputs: Any) -> dict[str, Any]:
    def arrive(module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        raise _Arrival(kwargs)

    try:
        with model.get_decoder().register_forward_pre_hook(arrive, with_kwargs=True, prepend=True):
            model.base_model.forward(**inputs, use_cache=False)
    except _Arrival as arrival:
        return arrival.args[0]
    raise RuntimeError(f"{type(model).__name__} did not call its language model")
