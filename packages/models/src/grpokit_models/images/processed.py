"""A text with images, as a processor gives it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # [1, tokens], and 0 on text
SEEN_IMAGES = "cross_attention_mask"  # [1, tokens, ...]: which images each token attends to
PER_TOKEN = (*TOKEN_TYPES, SEEN_IMAGES)


@dataclass(frozen=True)
class Images:
    """A stretch of text that holds images and ends in text. Two are equal if their tokens and their pixels are."""

    token_ids: tuple[int, ...] = field(compare=False, repr=False)  # with a placeholder for each of the images' tokens
    tensors: Mapping[str, Tensor] = field(compare=False, repr=False)  # the model's other inputs, such as `pixel_values`
    digest: str
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)  # what frozen towers have made of it

    @classmethod
    def of(cls, processed: Mapping[str, Any]) -> "Images":
        """From what a processor returns for one text, with `return_tensors="pt"` and no padding."""
        ids = processed["input_ids"]
        if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) != 1:
            raise ValueError('Images.of takes a processor\'s result for one text, with return_tensors="pt".')
        tensors = {
            name: value.cpu().contiguous()
            for name, value in sorted(processed.items())
            if isinstance(value, Tensor) and name not in ("attention_mask", "labels")
        }
        digest = hashlib.sha256()
        for name, tensor in tensors.items():
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return cls(tuple(tensors.pop("input_ids")[0].tolist()), tensors, digest.hexdigest())

    def part(self, start: int, end: int | None = None) -> "Images":
        """With some of the text before or after the images cut off."""
        cut = {name: self.tensors[name][:, start:end].clone() for name in PER_TOKEN if name in self.tensors}
        digest = hashlib.sha256(f"{self.digest} {start} {end}".encode()).hexdigest()
        return Images(self.token_ids[start:end], {**self.tensors, **cut}, digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Images, (self.token_ids, self.tensors, self.digest)  # The memo is of this process's model.


Placed = tuple[tuple[int, Images], ...]  # The images of a text, each with the index at which its tokens start.


def check_placed(token_ids: Any, placed: Placed, name: str) -> None:
    end = 0
    for start, images in placed:
        if start < end or tuple(token_ids[start : start + len(images.token_ids)]) != images.token_ids:
            raise ValueError(
                f"{name} does not hold the tokens of its images at index {start}. Pass the processor's whole "
                "input_ids, with the index at which they start, in the order of the text."
            )
        end = start + len(images.token_ids)
