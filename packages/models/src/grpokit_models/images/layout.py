"""Images in texts that lie end to end in one pass, as in a prefill or a pack.

The model is called as for text alone, and the images join at its language model. So a sampled placeholder is a token
like any other. Shapes: T tokens in the pass, and W the hidden size.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpokit_models.describe import describe
from grpokit_models.images.blocks import ImageBlocks
from grpokit_models.images.encoding import Encoded, encode, image_places
from grpokit_models.images.processed import Images, Placed


class Run(NamedTuple):
    """A prompt or a completion. It may lack the text at the end of its last images."""

    length: int
    images: Placed = ()
    continues: int | None = None  # the earlier run that is its prompt


class ImageLayout:
    def __init__(self, model: Any, runs: Sequence[Run]) -> None:
        parts = describe(model.config).images
        if parts is None:
            raise ValueError(f"It is not known how {type(model).__name__} takes images. Run it unpacked.")
        self._model, self._parts, self._runs = model, parts, runs
        self._starts = list(accumulate((run.length for run in runs), initial=0))
        places = []
        for number, start, images in self._placed():
            own = start + image_places(model, images)
            if not len(own) or own[-1] >= runs[number].length:
                raise ValueError("A text must hold its images' placeholders, and end in text after them.")
            places.append((number, own))
        self._places = torch.cat([self._starts[number] + own for number, own in places]).to(model.device)
        self.blocks = ImageBlocks(self._blocks(places), parts, model.device) if parts.blocks_in_windows else None
        self.shifts = [0] * len(runs)  # from the index of a token that follows each run to its position; see `join`

    def join(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The language model's keyword arguments with the images in them, from those for the text alone."""
        texts = list(dict.fromkeys(images for _, _, images in self._placed()))
        found = dict(zip(texts, encode(self._model, self._parts, texts, self._starts[-1]), strict=True))
        encoded = [found[images] for _, _, images in self._placed()]
        text = inputs["inputs_embeds"]
        embeds = torch.cat([one.embeds for one in encoded]).to(text.dtype)
        inputs = inputs | {"inputs_embeds": text.index_copy(1, self._places, embeds[None])}
        if encoded[0].deep:
            mask = torch.zeros(text.shape[:2], dtype=torch.bool, device=text.device)
            inputs["visual_pos_masks"] = mask.index_fill_(1, self._places, True)
            by_layer = zip(*(one.deep for one in encoded), strict=True)
            inputs["deepstack_visual_embeds"] = [torch.cat(layer) for layer in by_layer]
        if self._parts.spatial_positions:
            inputs["position_ids"] = inputs["position_ids"] + self._offsets(found)[:, None]
        return inputs

    def _placed(self) -> Iterator[tuple[int, int, Images]]:
        return ((number, *pair) for number, run in enumerate(self._runs) for pair in run.images)

    def _offsets(self, encoded: dict[Images, Encoded]) -> Tensor:
        """[3, T]. An image takes fewer positions than tokens, which shifts all that follows it."""
        offsets = torch.zeros(3, self._starts[-1], dtype=torch.int64, device=self._places.device)
        for number, run in enumerate(self._runs):
            own = offsets[:, self._starts[number] : self._starts[number + 1]]
            shift = 0 if run.continues is None else self.shifts[run.continues]
            own += shift
            for start, images in run.images:
                within = encoded[images].offsets
                assert within is not None
                end, last = min(start + within.shape[1], run.length), int(within[0, -1])
                own[:, start:end] += within[:, : end - start]
                own[:, end:] += last
                shift += last
            self.shifts[number] = shift
        return offsets

    def _blocks(self, places: list[tuple[int, Tensor]]) -> list[tuple[Tensor, int]]:
        """For each unbroken run of image tokens, all tokens of its text up to its end, and its size."""
        blocks = []
        for number, own in places:
            prompt, start = self._runs[number].continues, self._starts[number]
            before = [] if prompt is None else range(self._starts[prompt], self._starts[prompt + 1])
            for block in own.tensor_split(((own.diff() > 1).nonzero()[:, 0] + 1).tolist()):
                tokens = [*before, *range(start, start + int(block[-1]) + 1)]
                blocks.append((torch.tensor(tokens, device="cpu"), len(block)))
        return blocks
