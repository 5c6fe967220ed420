"""Images for a model's own forward pass and `generate`, in any family. Shapes: B rows of L tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from grpokit_models.describe import describe
from grpokit_models.images.processed import PER_TOKEN, SEEN_IMAGES, Placed


@contextmanager
def stock_inputs(model: Any, input_ids: Tensor, rows: Sequence[Placed]) -> Iterator[dict[str, Tensor]]:
    """Keyword arguments for rows that are padded on the right. Call the model inside the block.

    A model counts its placeholders, and one that was sampled has no image. So it is hidden from all but the embedding.
    """
    inputs = image_inputs(input_ids, rows) | {"input_ids": input_ids}
    if not any(rows):
        yield inputs
        return
    if model.config.model_type == "paligemma":  # Its tokens of type 0 all see each other, so only a prompt may have it.
        for types, ((start, images), *_) in zip(inputs["token_type_ids"], rows, strict=True):
            types[start + len(images.token_ids) :] = 1
    placeholder, embedding = getattr(model.config, "image_token_id", None) or -1, model.get_input_embeddings()
    strays = input_ids == placeholder
    for row, placed in enumerate(rows):
        for start, images in placed:
            strays[row, start : start + len(images.token_ids)] = False
    if not strays.any():
        yield inputs
        return
    if (parts := describe(model.config).images) and parts.pads_placeholders:
        yield inputs | {"input_ids": input_ids.masked_fill(strays, model.config.get_text_config().pad_token_id)}
        return

    def restore(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        fits = args and args[0].shape == strays.shape and placeholder < len(embedding.weight)
        return (args[0].masked_fill(strays, placeholder),) if fits else None

    with embedding.register_forward_pre_hook(restore):
        yield inputs | {"input_ids": input_ids.masked_fill(strays, 0)}


def image_inputs(input_ids: Tensor, rows: Sequence[Placed]) -> dict[str, Tensor]:
    inputs, device = {}, input_ids.device
    for name in {name for placed in rows for _, images in placed for name in images.tensors}:
        if name in PER_TOKEN:
            inputs[name] = _for_each_token(name, input_ids.shape, rows).to(device)
        else:
            inputs[name] = _joined([_of_a_row(name, placed, device) for placed in rows if placed], 0)
    return inputs


def _of_a_row(name: str, placed: Placed, device: torch.device) -> Tensor:
    """Some processors give each text one entry, [1, images, ...], and others each image or each patch."""
    pixels = placed[0][1].tensors.get("pixel_values")
    by_text = pixels is not None and pixels.ndim == 5 and "image_sizes" not in placed[0][1].tensors
    return _joined([images.tensors[name].to(device) for _, images in placed], int(by_text))


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    """Padded with zeros, as a processor pads images of several sizes."""
    if len(parts) == 1:
        return parts[0]
    most = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]

    def padded(part: Tensor) -> Tensor:
        gaps = [0 if axis == dim else most[axis] - size for axis, size in enumerate(part.shape)]
        return nn.functional.pad(part, [side for gap in reversed(gaps) for side in (0, gap)]) if any(gaps) else part

    return torch.cat(list(map(padded, parts)), dim)


def _for_each_token(name: str, shape: torch.Size, rows: Sequence[Placed]) -> Tensor:
    like = next(images.tensors[name] for placed in rows for _, images in placed)
    whole = like.new_zeros(*shape, *like.shape[2:])
    for row, placed in enumerate(rows):
        for start, images in placed:
            own = images.tensors[name][0, : shape[1] - start]
            whole[row, start : start + len(own)] = own
            if name == SEEN_IMAGES:
                whole[row, start + len(own) :] = own[-1]
    return whole
