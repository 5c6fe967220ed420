"""Run a model's own code on images, up to where it calls its language model.

That is the one place at which all families and releases agree. Shapes: T tokens of the text, N of them from images, and
W the hidden size.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grpokit_models.images.processed import TOKEN_TYPES, Images
from grpokit_models.images.stock import image_inputs
from grpokit_models.images.varlen_tower import varlen_tower
from grpokit_models.spec import ImageParts

_BATCH_TOKENS = 5120  # A larger batch is no faster.
# The backward pass holds a batch's activations where the language model's were, and they take more for each token.
_BATCH_SHARE = 1 / 3  # of the pass's tokens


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


def fast_tower(model: Any, parts: ImageParts) -> AbstractContextManager[None]:
    return varlen_tower(model) if parts.varlen_tower else nullcontext()


def encode(model: Any, parts: ImageParts, texts: Sequence[Images], pass_tokens: int) -> list[Encoded]:
    """The images of one pass of the language model, which has `pass_tokens` tokens."""
    if is_tower_frozen(model):
        return [_remembered(model, parts, images) for images in texts]
    run, most_tokens = partial(_encode, model, parts), _BATCH_TOKENS if parts.varlen_tower else 0
    if torch.is_grad_enabled():  # A tower's activations can outweigh the language model's.
        run = partial(checkpoint, run, use_reentrant=False)
        most_tokens = min(most_tokens, int(_BATCH_SHARE * pass_tokens))
    batches = _batches(texts, most_tokens)
    return [encoded for batch in batches for encoded in run(batch, _inputs(model, parts, batch))]


def _remembered(model: Any, parts: ImageParts, images: Images) -> Encoded:
    """A frozen tower runs once for a text. It takes no batch, since a resumed run would batch and round otherwise."""
    device = model.device.type
    key = id(model), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    if key not in images.memo:
        with torch.no_grad():
            [images.memo[key]] = _encode(model, parts, [images], _inputs(model, parts, [images]))
    return images.memo[key]


def _batches(texts: Sequence[Images], most_tokens: int) -> Iterator[list[Images]]:
    batch: list[Images] = []
    for images in texts:
        if batch and sum(len(one.token_ids) for one in (*batch, images)) > most_tokens:
            yield batch
            batch = []
        batch.append(images)
    yield batch


def _starts(batch: Sequence[Images]) -> list[int]:
    return list(accumulate((len(images.token_ids) for images in batch[:-1]), initial=0))


def _inputs(model: Any, parts: ImageParts, batch: Sequence[Images]) -> dict[str, Tensor]:
    """The texts end to end, in one row."""
    ids = torch.tensor([[token for images in batch for token in images.token_ids]], device=model.device)
    inputs = image_inputs(ids, [tuple(zip(_starts(batch), batch, strict=True))]) | {"input_ids": ids}
    if parts.spatial_positions:
        return inputs
    # Then token types only shape masks, which nothing here reads.
    return {name: tensor for name, tensor in inputs.items() if name not in TOKEN_TYPES}


def _encode(model: Any, parts: ImageParts, batch: Sequence[Images], inputs: dict[str, Tensor]) -> list[Encoded]:
    starts, device = _starts(batch), model.device
    places = [start + image_places(model, images) for start, images in zip(starts, batch, strict=True)]
    all_places, counts = torch.cat(places).to(device), [len(own) for own in places]
    with fast_tower(model, parts):
        given = _language_inputs(model, **inputs)
    embeds = given["inputs_embeds"][0].index_select(0, all_places).split(counts)
    deep = [layer.split(counts) for layer in given.get("deepstack_visual_embeds") or ()]
    offsets = _offsets(given["position_ids"][-3:, 0], starts) if parts.spatial_positions else [None] * len(batch)
    return [Encoded(embeds[i], tuple(layer[i] for layer in deep), offsets[i]) for i in range(len(batch))]


def _offsets(positions: Tensor, starts: list[int]) -> list[Tensor]:
    """Each text ends in a token of text, whose offset the next one has inherited."""
    offsets = positions - torch.arange(positions.shape[1], device=positions.device)
    first, *others = offsets.tensor_split(starts[1:], dim=1)
    return [first, *(own - offsets[:, start - 1, None] for own, start in zip(others, starts[1:], strict=True))]


def _language_inputs(model: Any, **inputs: Any) -> dict[str, Any]:
    def arrive(module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        raise _Arrival(kwargs)

    try:
        with model.get_decoder().register_forward_pre_hook(arrive, with_kwargs=True, prepend=True):
            model.base_model.forward(**inputs, use_cache=False)
    except _Arrival as arrival:
        return arrival.args[0]
    raise RuntimeError(f"{type(model).__name__} did not call its language model")
