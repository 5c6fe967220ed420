"""Completions that a function of the user's samples, through TRL's `rollout_func` contract."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from grpokit.metrics.averages import Averages
from grpokit.model.places import Model
from grpokit.records import Group, Member, Messages, Prompt
from grpokit.rollout.sources import GroupQueue
from grpokit_checkpointing import autocast
from grpokit_generation import Completion
from grpokit_models import Placed

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


def bound_to(trainer: object, func: Callable[..., object]) -> Callable[[list[str | Messages]], object]:
    """The result keeps the function's name, by which a resumed run knows it."""
    return functools.wraps(func)(lambda prompts: func(prompts, trainer))


@dataclass(frozen=True, kw_only=True)
class CustomRollouts:
    func: Callable[[list[str | Messages]], object]  # of the prompts, each repeated once per completion
    model: Model
    autocast_dtype: torch.dtype | None
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: Collection[int]
    stop_strings: Sequence[str]

    def __call__(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, queue: GroupQueue | None
    ) -> list[Group]:
        contents = [prompt.content for prompt in prompts for _ in range(group_size)]
        self.model.eval()
        with autocast(self.model.device, self.autocast_dtype):
            output = self.func([copy.deepcopy(content) for content in contents])
        rows = _rows(output, len(contents))
        members = [self._member(prompts[i // group_size], row, i) for i, row in enumerate(rows)]
        return [
            Group(prompt, tuple(members[i * group_size : (i + 1) * group_size])) for i, prompt in enumerate(prompts)
        ]

    def _member(self, prompt: Prompt, row: dict[str, object], index: int) -> Member:
        prompt_ids = self._ids(row.pop("prompt_ids"), f"prompt_ids[{index}]")
        token_ids = self._ids(row.pop("completion_ids"), f"completion_ids[{index}]")
        logprobs = _per_token(row.pop("logprobs"), len(token_ids), f"logprobs[{index}]")
        mask = _per_token(row.pop("env_mask", None), len(token_ids), f"env_mask[{index}]")
        if logprobs is None:
            logprobs = [None] * len(token_ids)
        sampler_logprobs = tuple(math.nan if value is None else float(value) for value in logprobs)
        completion = Completion(token_ids, sampler_logprobs, finished=self._is_finished(token_ids))
        written = tuple(map(bool, mask)) if mask else None
        images = self._placed(prompt, prompt_ids, index)
        return Member(prompt.content, prompt_ids, completion, written, arguments=row, images=images)

    def _placed(self, prompt: Prompt, ids: tuple[int, ...], index: int) -> Placed:
        """The function may have written other text before and after the prompt's images."""
        if not prompt.images or ids == prompt.token_ids:
            return prompt.images
        [(_, whole)] = prompt.images
        placeholder = getattr(self.model.config, "image_token_id", None)
        places = [place for place, token in enumerate(whole.token_ids) if token == placeholder]
        if places and placeholder in ids:
            images = whole.part(max(places[0] - 1, 0), places[-1] + 2)
            start = ids.index(placeholder) - min(places[0], 1)
            if ids[start : start + len(images.token_ids)] == images.token_ids:
                return ((start, images),)
        raise ValueError(
            f"rollout_func returned prompt_ids[{index}] without the tokens of that prompt's images. "
            "Return the input_ids that trainer.processing_class gives for its text and its images."
        )

    def _is_finished(self, token_ids: tuple[int, ...]) -> bool:
        """Whether the last token is a stop token or completes a stop string."""
        if token_ids[-1] in self.stop_token_ids:
            return True
        if not self.stop_strings:
            return False
        decode = functools.partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        text, before = str(decode(list(token_ids))), str(decode(list(token_ids[:-1])))
        return any(text.rfind(string) > before.rfind(string) for string in self.stop_strings)

    def _ids(self, values: object, name: str) -> tuple[int, ...]:
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        try:
            ids = tuple(map(operator.index, _listed(values)))
        except TypeError:
            ids = ()
        if not ids or min(ids) < 0 or max(ids) >= vocabulary:
            raise ValueError(
                f"rollout_func returned {name}={values!r:.80}. "
                f"Return a list of one or more token ids, from 0 to {vocabulary - 1}, without padding."
            )
        return ids


def _rows(output: object, count: int) -> list[dict[str, object]]:
    """Each completion's entry of every list. Any other value is shared by all of them."""
    if not isinstance(output, Mapping) or not set(_REQUIRED) <= output.keys():
        got = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ValueError(
            f"rollout_func returned {got}. Return a dict with {', '.join(_REQUIRED)}; logprobs may be None."
        )
    columns = {}
    for name, values in output.items():
        if name in (*_REQUIRED, "env_mask"):
            values = _listed(values)
        if not isinstance(values, list):
            values = [values] * count
        if len(values) != count:
            raise ValueError(
                f"rollout_func returned {len(values)} entries of {name!r} for {count} prompts. "
                "Return one for each: the prompts are already repeated num_generations times."
            )
        columns[name] = values
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _per_token(values: object, count: int, name: str) -> list[float | None] | None:
    values = _listed(values)
    if values is None:
        return None
    if (
        not isinstance(values, list)
        or len(values) != count
        or not all(isinstance(v, int | float | None) for v in map(_listed, values))
    ):
        raise ValueError(
            f"rollout_func returned {name}={values!r:.80} for {count} tokens. Return one number per token."
        )
    return values


def _listed(values: object) -> Any:
    """A tensor, an array or a tuple as a list, and anything else as it is."""
    if hasattr(values, "tolist"):
        return values.tolist()
    if isinstance(values, tuple):
        return list(values)
    return values
