"""Turn dataset rows into prompts, and find bad rows before training starts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from grpokit.data.arrow_nulls import row_cleaner
from grpokit.data.chat_template import ChatTemplate, encode_chat
from grpokit.data.limits import size_or_text_fault
from grpokit.data.prompt_shape import prompt_fault
from grpokit.records import Messages, Prompt

# A row is tokenized ahead of time only if its bytes, plus this allowance for a chat template, could fill the context.
_TEMPLATE_TOKENS = 512


class DatasetRows(Protocol):
    """A `datasets.Dataset`, or any sequence of dicts."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Mapping[str, Any]: ...


def check_dataset(dataset: DatasetRows, name: str, *, needs_prompt: bool = True) -> None:
    """Raise unless the dataset has rows and each row has a well-formed prompt. This needs no model."""
    if isinstance(dataset, Mapping):
        raise TypeError(f"{name} is a mapping with the keys {list(dataset)}. Pass one split, or a list of rows.")
    if isinstance(dataset, str) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{name} is a {type(dataset).__name__}. Pass a datasets.Dataset, a streaming one or a list of dicts."
        )
    if len(dataset) == 0:
        raise ValueError(f"{name} has no rows. Pass at least one row with a 'prompt'.")
    first = dataset[0]
    if not isinstance(first, Mapping):
        raise TypeError(f"A row of {name} is a {type(first).__name__}. Make each a dict such as {{'prompt': '...'}}.")
    if needs_prompt and "prompt" not in first:
        raise ValueError(f"{name} has no 'prompt' column. Rename the one that holds the prompts, among {list(first)}.")
    if images := {"image", "images"} & set(first):
        raise ValueError(f"{name} has the column {images.pop()!r}, but only text models are supported. Remove it.")
    for index, content in enumerate(prompt_contents(dataset)):
        if fault := size_or_text_fault({"prompt": content}):
            raise ValueError(f"In the prompt of row {index} of {name} (counted from 0), {fault}")
        if content is None and not needs_prompt:
            continue
        if fault := prompt_fault(content):
            raise ValueError(f"The prompt in row {index} of {name} (counted from 0) {fault}. Fix or remove that row.")


@dataclass(frozen=True, kw_only=True)
class PromptReader:
    tokenizer: PreTrainedTokenizerBase
    template_kwargs: Mapping[str, object]
    keep_columns: bool
    max_tokens: int | None  # of a prompt

    def read(self, dataset: DatasetRows, draws: Iterable[tuple[int, int]]) -> list[Prompt]:
        """The prompts for (row, seed) pairs."""
        clean = row_cleaner(dataset)
        rows = [(index, seed, clean(dataset[index])) for index, seed in draws]
        encoded = self.encode_all([(index, columns["prompt"]) for index, _, columns in rows])
        prompts = []
        for (index, seed, columns), ids in zip(rows, encoded, strict=True):
            content = columns.pop("prompt")
            prompts.append(Prompt(index, content, ids, columns if self.keep_columns else {}, seed))
        return prompts

    def check_lengths(self, dataset: DatasetRows) -> None:
        """Raise now for a row that the template rejects or the model has no room for, not hours into the run."""
        self.check_contents(enumerate(prompt_contents(dataset)))

    def check_contents(self, contents: Iterable[tuple[int, str | Messages]]) -> None:
        """Encode, of these (row, prompt) pairs, the first with each sequence of roles and any that may be too long."""
        seen_roles = set()
        allowance = _TEMPLATE_TOKENS + len(str(self.template_kwargs).encode())
        for index, content in contents:
            roles = () if isinstance(content, str) else tuple(message["role"] for message in content)
            size = len(str(content).encode()) + allowance
            if roles not in seen_roles or (self.max_tokens is not None and size > self.max_tokens):
                seen_roles.add(roles)
                self.encode(content, index)

    def encode(self, content: str | Messages, index: int) -> tuple[int, ...]:
        return self.encode_all([(index, content)])[0]

    def encode_all(self, contents: Sequence[tuple[int, str | Messages]]) -> list[tuple[int, ...]]:
        """Encode (row, prompt) pairs. Texts go to the tokenizer together, which spreads them over the cores."""
        texts = [content for _, content in contents if isinstance(content, str)]
        text_ids: Iterator[list[int]] = iter(())
        if texts:
            text_ids = iter(self.tokenizer(texts, return_attention_mask=False)["input_ids"])
        template = ChatTemplate(self.tokenizer, {"add_generation_prompt": True, **self.template_kwargs})
        encoded = []
        for index, content in contents:
            ids = next(text_ids) if isinstance(content, str) else encode_chat(template, content, index)
            encoded.append(self._checked(ids, index))
        return encoded

    def _checked(self, ids: list[int], index: int) -> tuple[int, ...]:
        if not ids:
            raise ValueError(f"The prompt in row {index} (counted from 0) has no tokens. Fix or remove that row.")
        if self.max_tokens is not None and len(ids) > self.max_tokens:
            raise ValueError(
                f"The prompt in row {index} (counted from 0) has {len(ids)} tokens, but the model's context leaves "
                f"room for {self.max_tokens}. Shorten or remove that row, or lower max_completion_length."
            )
        return tuple(ids)


class UntokenizedReader(PromptReader):
    """For a `rollout_func`, which applies its own template and tokenizer."""

    def encode_all(self, contents: Sequence[tuple[int, str | Messages]]) -> list[tuple[int, ...]]:
        return [()] * len(contents)


def prompt_limit(config: PretrainedConfig, max_completion_length: int) -> int | None:
    """The longest prompt that a model can take."""
    config = config.get_text_config()
    context = getattr(config, "max_position_embeddings", None)
    if not context or context < 0:
        return None
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        # A table of learned positions ends, so the whole completion must fit in it. Rotary positions go on.
        if max_completion_length >= context:
            raise ValueError(
                f"max_completion_length={max_completion_length} leaves no room for a prompt in the model's "
                f"{context} positions. Lower it, and eval_max_completion_length if you set that."
            )
        return context - max_completion_length
    return int(context * max(1, rope.get("factor") or 1))


def prompt_contents(dataset: Any) -> Iterator[Any]:
    clean = row_cleaner(dataset)
    if hasattr(dataset, "select_columns") and "prompt" in dataset.column_names and dataset.format["type"] is None:
        for batch in dataset.select_columns("prompt").iter(batch_size=4096):
            yield from (clean({"prompt": content})["prompt"] for content in batch["prompt"])
    else:
        yield from (clean(dataset[index]).get("prompt") for index in range(len(dataset)))
