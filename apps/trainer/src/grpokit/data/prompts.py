"""Turn dataset rows into prompts, and find bad rows before training starts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from jinja2 import TemplateError
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from grpokit.data.arrow_nulls import row_cleaner
from grpokit.data.limits import size_or_text_fault
from grpokit.data.prompt_shape import prompt_fault
from grpokit.records import Messages, Prompt

# A row is tokenized ahead of time only if its bytes, plus this allowance for a chat template, could fill the context.
_TEMPLATE_TOKENS = 512
_ROLES = ("system", "user", "assistant", "tool")
_MARKER = "grpokit-marker"


class DatasetRows(Protocol):
    """A `datasets.Dataset`, or any sequence of dicts."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Mapping[str, Any]: ...


def check_dataset(dataset: Any, name: str, *, needs_prompt: bool = True) -> None:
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
        if (needs_prompt or content is not None) and (fault := prompt_fault(content)):
            raise ValueError(f"The prompt in row {index} of {name} (counted from 0) {fault}. Fix or remove that row.")


class ChatTemplate:
    """A tokenizer's template. Some multimodal ones read only a list of parts, and drop a string without a word."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._parts_by_role: dict[str, bool] = {}

    def apply(self, messages: Messages, **options: Any) -> Any:
        """`apply_chat_template`, with each text in the form that the template reads for its role."""
        if self._tokenizer.chat_template is None and "chat_template" not in self._options:
            raise ValueError(
                "The prompts are chat messages, but the tokenizer has no chat template. "
                "Use text prompts or an instruct model, or set tokenizer.chat_template."
            )
        chat = [self._readable(message) for message in messages]
        return self._tokenizer.apply_chat_template(chat, **{**self._options, **options})

    def _readable(self, message: dict[str, Any]) -> dict[str, Any]:
        if isinstance(message.get("content"), str) and self._needs_parts(message["role"]):
            return {**message, "content": _as_parts(message["content"])}
        return message

    def _needs_parts(self, role: str) -> bool:
        if role not in self._parts_by_role:
            self._parts_by_role[role] = not self._shows(role, _MARKER) and self._shows(role, _as_parts(_MARKER))
        return self._parts_by_role[role]

    def _shows(self, role: str, content: str | list[dict[str, str]]) -> bool:
        chat: Messages = [{"role": role, "content": content}]
        if role != "user":
            question = self._readable({"role": "user", "content": "?"})
            chat = [*chat, question] if role == "system" else [question, *chat]
        plain = {"tokenize": False, "add_generation_prompt": False, "continue_final_message": False}
        try:
            return _MARKER in str(self._tokenizer.apply_chat_template(chat, **{**self._options, **plain}))
        except (TemplateError, TypeError, ValueError):
            return False


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


@dataclass(frozen=True, kw_only=True)
class PromptReader:
    tokenizer: PreTrainedTokenizerBase
    template_kwargs: Mapping[str, Any]
    keep_columns: bool
    max_tokens: int | None  # of a prompt

    def read(self, dataset: DatasetRows, draws: Iterable[tuple[int, int]]) -> list[Prompt]:
        """The prompts for (row, seed) pairs."""
        clean = row_cleaner(dataset)
        rows = [(index, seed, clean(dataset[index])) for index, seed in draws]
        contents = [(index, columns.pop("prompt")) for index, _, columns in rows]
        return [
            Prompt(index, content, ids, columns if self.keep_columns else {}, seed)
            for (index, seed, columns), (_, content), ids in zip(rows, contents, self.encode_all(contents), strict=True)
        ]

    def check_lengths(self, dataset: DatasetRows) -> None:
        """Raise now for a row that the template rejects or the model has no room for, not hours into the run."""
        self.check_contents(enumerate(prompt_contents(dataset)))

    def check_contents(self, contents: Iterable[tuple[int, str | Messages]]) -> None:
        """The same for (row, prompt) pairs."""
        shapes, allowance = set(), _TEMPLATE_TOKENS + len(str(self.template_kwargs).encode())
        for index, content in contents:
            roles = () if isinstance(content, str) else tuple(message["role"] for message in content)
            size = len(str(content).encode()) + allowance
            if roles not in shapes or (self.max_tokens is not None and size > self.max_tokens):
                shapes.add(roles)
                self.encode(content, index)

    def encode(self, content: str | Messages, index: int) -> tuple[int, ...]:
        return self.encode_all([(index, content)])[0]

    def encode_all(self, contents: Sequence[tuple[int, str | Messages]]) -> list[tuple[int, ...]]:
        """Of (row, prompt) pairs. Texts go to the tokenizer together, which spreads them over the cores."""
        texts = [content for _, content in contents if isinstance(content, str)]
        encoded = iter(self.tokenizer(texts, return_attention_mask=False)["input_ids"] if texts else ())
        chat = ChatTemplate(self.tokenizer, {"add_generation_prompt": True, **self.template_kwargs})
        return [
            self._checked(next(encoded) if isinstance(content, str) else _encode_chat(chat, content, index), index)
            for index, content in contents
        ]

    def _checked(self, ids: list[int], index: int) -> tuple[int, ...]:
        if not ids:
            raise ValueError(f"The prompt in row {index} (counted from 0) has no tokens. Fix or remove that row.")
        if self.max_tokens is not None and len(ids) > self.max_tokens:
            raise ValueError(
                f"The prompt in row {index} (counted from 0) has {len(ids)} tokens, but the model's context leaves "
                f"room for {self.max_tokens}. Shorten or remove that row, or lower max_completion_length."
            )
        return tuple(ids)


def _encode_chat(template: ChatTemplate, messages: Messages, index: int) -> list[int]:
    """Many templates skip a message whose role they do not know, such as `User` or `human`, without a word."""
    ids = _chat_ids(template, messages, index)
    for place, message in enumerate(messages):
        if message["role"] in _ROLES or not isinstance(message.get("content"), str):
            continue
        changed = [*messages[:place], {**message, "content": f"{message['content']} 1"}, *messages[place + 1 :]]
        if _chat_ids(template, changed, index) == ids:
            raise ValueError(
                f"The chat template leaves out the message with the role {message['role']!r:.60} in row {index} "
                f"(counted from 0). Give it one of the roles {', '.join(_ROLES)}."
            )
    return ids


def _chat_ids(template: ChatTemplate, messages: Messages, index: int) -> list[int]:
    try:
        return template.apply(messages, tokenize=True, return_dict=False)
    except TemplateError as error:
        raise ValueError(f"The chat template rejects the prompt in row {index} (counted from 0): {error}") from error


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
    if not (rope := getattr(config, "rope_parameters", None)):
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
