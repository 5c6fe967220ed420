"""Turn dataset rows into prompts, and find bad rows before training starts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from grpokit.data.arrow_nulls import row_cleaner
from grpokit.data.chat_template import ChatTemplate, encode_chat
from grpokit.data.images.checking import THREADS, telling_rows
from grpokit.data.images.messages import COLUMNS as IMAGE_COLUMNS
from grpokit.data.images.processing import TEXT_ONLY, ImageReader
from grpokit.data.rows import DatasetRows, has_image_column, is_plain, prompt_contents, row_at, rows_with_images
from grpokit.records import Messages, Prompt
from grpokit_models import Images, Placed

# A row is tokenized ahead of time only if its bytes, plus this allowance for a chat template, could fill the context.
_TEMPLATE_TOKENS = 512
EMPTY_PROMPT: Messages = [{"role": "user", "content": ""}]  # of a row whose environment writes it


@dataclass(frozen=True, kw_only=True)
class PromptReader:
    tokenizer: PreTrainedTokenizerBase
    images: ImageReader = TEXT_ONLY
    template_kwargs: Mapping[str, object]
    keep_columns: bool
    max_tokens: int | None  # of a prompt
    looks_ahead: bool = False  # whether the model's tokens all see each other, unless a processor marks the prompt

    def read(self, dataset: DatasetRows, draws: Iterable[tuple[int, int]]) -> list[Prompt]:
        """The prompts for (row, seed) pairs."""
        clean = row_cleaner(dataset)
        prompts = []
        for index, seed in draws:
            row = clean(dataset[index])
            content = row.pop("prompt")
            prompts.append(Prompt(index, content, (), self.kept(row), seed))
        return self.encoded(prompts)

    def kept(self, row: dict[str, Any]) -> dict[str, Any]:
        return row if self.keep_columns else {name: row[name] for name in IMAGE_COLUMNS if name in row}

    def encoded(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """With their tokens and images."""
        shown = [self.images.is_needed(prompt.content, prompt.columns) for prompt in prompts]
        plain = [(one.index, one.content) for one, has_images in zip(prompts, shown, strict=True) if not has_images]
        ids = iter(self.encode_all(plain))
        with ThreadPoolExecutor(THREADS) as pool:
            processed = pool.map(self._with_images, compress(prompts, shown))
            pairs = zip(prompts, shown, strict=True)
            return [next(processed) if has_images else replace(one, token_ids=next(ids)) for one, has_images in pairs]

    def _with_images(self, prompt: Prompt) -> Prompt:
        where = f"row {prompt.index} (counted from 0)"
        chat = self.images.messages(prompt.content, prompt.columns, where)
        ids, images = self.images.encode(chat, self.template_kwargs, where)
        return replace(prompt, content=chat, token_ids=self._checked(ids, prompt.index, images), images=images)

    def check_images(self, dataset: DatasetRows, name: str) -> Images | None:
        """Raise now for an image that cannot be opened or processed. Returns the smallest that it processed."""
        clean = row_cleaner(dataset)

        def prompt_at(index: int) -> Prompt:
            row = clean(row_at(dataset, index, name))
            return Prompt(index, row.pop("prompt", None) or EMPTY_PROMPT, (), row, 0)

        def messages(index: int) -> Messages:
            prompt = prompt_at(index)
            if not self.images.is_needed(prompt.content, prompt.columns):
                return []
            return self.images.messages(prompt.content, prompt.columns, f"row {index} of {name} (counted from 0)")

        rows = telling_rows(rows_with_images(dataset), messages, THREADS if is_plain(dataset) else 1)
        samples = [images for prompt in self.encoded(list(map(prompt_at, rows))) for _, images in prompt.images]
        return min(samples, key=lambda images: len(images.token_ids), default=None)

    def check_lengths(self, dataset: DatasetRows) -> None:
        """Raise now for a row that the template rejects or the model has no room for, not hours into the run."""
        self.check_contents(self.text_contents(dataset))

    def text_contents(self, dataset: DatasetRows) -> Iterator[tuple[int, Any]]:
        """The (row, prompt) pairs that `check_images` leaves out."""
        columns = dict.fromkeys(IMAGE_COLUMNS if has_image_column(dataset) else ())
        contents = enumerate(prompt_contents(dataset))
        return ((index, content) for index, content in contents if not self.images.is_needed(content, columns))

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

    def _checked(self, ids: Sequence[int], index: int, images: Placed = ()) -> tuple[int, ...]:
        if self.looks_ahead and not images:
            raise ValueError(
                f"Row {index} (counted from 0) has no image, and this model reads text in both directions, so a "
                "completion would see its own future. Choose a causal model, or give PaliGemma an image in every row."
            )
        if not ids:
            raise ValueError(f"The prompt in row {index} (counted from 0) has no tokens. Fix or remove that row.")
        if self.max_tokens is not None and len(ids) > self.max_tokens:
            raise ValueError(
                f"The prompt in row {index} (counted from 0) has {len(ids)} tokens, but the model's context leaves "
                f"room for {self.max_tokens}. Shorten or remove that row, or lower max_completion_length or "
                "max_image_pixels."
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
