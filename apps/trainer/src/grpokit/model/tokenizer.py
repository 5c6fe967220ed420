"""Load a model's tokenizer and processor, and find the tokens that end a completion."""

from typing import Any

from jinja2 import TemplateError
from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from grpokit.config import GRPOConfig
from grpokit.data.chat_template import ChatTemplate
from grpokit.model import multimodal
from grpokit.model.places import Model, base_place, first_line, place_of, processor_files


def load_tokenizer(model: Model | str, args: GRPOConfig, given: Any) -> PreTrainedTokenizerBase:
    """The given tokenizer, a processor's, or the one stored with the model."""
    tokenizer = getattr(given, "tokenizer", given) if given is not None else _stored_tokenizer(model, args)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"processing_class is a {type(given).__name__}. Pass a tokenizer from AutoTokenizer.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if given is not None and getattr(given, "chat_template", None):
        tokenizer.chat_template = given.chat_template
    elif tokenizer.chat_template is None:
        tokenizer.chat_template = multimodal.processor_template(processor_files(model, args))
    return tokenizer


def load_processor(model: Model | str, args: GRPOConfig, given: Any, tokenizer: PreTrainedTokenizerBase) -> Any:
    """The given processor, or the model's own around this tokenizer."""
    if isinstance(given, ProcessorMixin):
        return given
    place, fix = base_place(model, args), "Pass one from AutoProcessor as processing_class."
    try:
        processor = AutoProcessor.from_pretrained(place.name, **place.loading_options)
    except ImportError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"The model's processor lacks a package, usually torchvision. Install it: {cause}") from error
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load a processor from {place.name!r}. {fix} Cause: {first_line(error)}") from error
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"{place.name!r} holds no image processor. {fix}")
    processor.tokenizer = tokenizer
    # Beside the processor's template, an older checkpoint's tokenizer may have one that knows no images.
    template = (given is None and processor.chat_template) or tokenizer.chat_template
    processor.chat_template = tokenizer.chat_template = template
    return processor


def stop_token_ids(model: Model, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Every end-of-sequence token of the tokenizer and the checkpoint, and the chat template's end of turn."""
    declared = getattr(model.generation_config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list | tuple) else [declared])]
    return [token for token in dict.fromkeys([*ids, _end_of_turn(tokenizer)]) if token is not None]


def _stored_tokenizer(model: Model | str, args: GRPOConfig) -> PreTrainedTokenizerBase:
    place = place_of(model, args)
    if not place.file("tokenizer_config.json"):  # An adapter may have tokens or a template of its own.
        place = base_place(model, args)
    name, fix = place.name, "Save one there, or pass it as processing_class."
    if not name:
        raise ValueError("The model was not loaded from a folder or the Hub. Pass its tokenizer as processing_class.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **place.loading_options)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load a tokenizer from {name!r}. {fix} Cause: {first_line(error)}") from error
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError(f"{name!r} holds no tokenizer files. {fix}")
    return tokenizer


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The special token that the template puts straight after an assistant's words."""
    if tokenizer.chat_template is None:
        return None
    words = "grpokit-marker"
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": words}]
    try:
        after = str(ChatTemplate(tokenizer, {}).apply(chat, tokenize=False)).partition(words)[2].lstrip()
    except TemplateError:
        return None
    special = [
        i for i, token in tokenizer.added_tokens_decoder.items() if token.special and after.startswith(token.content)
    ]
    return special[0] if special else None
