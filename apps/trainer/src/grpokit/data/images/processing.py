"""Give messages with pictures to the model's processor."""

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import TemplateError

from grpokit.data.images.messages import blocks_of, column_images, has_media, map_images, pictures_of, with_pictures
from grpokit.data.images.opening import Opener
from grpokit.records import Messages
from grpokit_models import Images, Placed


class ImageReader:
    """Any thread may use it."""

    def __init__(self, opener: Opener, load_processor: Callable[[], Any] | None) -> None:
        """`load_processor` is None for a model that takes no images. It runs on first use, as it needs torchvision."""
        self.opener = opener
        self._load_processor = load_processor
        self._lock = threading.Lock()
        self._processors: tuple[Any, Any] | None = None

    @property
    def processor(self) -> Any:
        return self._loaded()[0]

    def is_needed(self, content: object, row: Mapping[str, Any]) -> bool:
        """As in TRL, a chat beside an empty image column goes the same way as one with images."""
        sources = column_images(row)
        if sources or has_media(content):
            return True
        return sources is not None and self._load_processor is not None and isinstance(content, list)

    def messages(self, content: str | Messages, row: Mapping[str, Any], where: str) -> Messages:
        """The prompt with its own pictures and those of the row's columns."""
        if self._load_processor is None:
            raise ValueError(
                f"There are images or other media in {where}, and the model takes only text. "
                "Choose a vision-language model, or remove them and any column named image or images."
            )
        if isinstance(content, str):
            raise ValueError(
                f"The prompt in {where} is text, but images need chat messages. "
                "Write it as [{'role': 'user', 'content': text}], with no chat template applied."
            )
        return with_pictures(content, column_images(row) or [], self.opener.open, where)

    def encode(self, chat: Messages, options: Mapping[str, Any], where: str) -> tuple[tuple[int, ...], Placed]:
        """The tokens and the images of a prompt that `messages` has made."""
        processor = self._loaded()[1]
        if marker := next((marker for marker in self.markers for one in blocks_of(chat) if marker in _text(one)), None):
            raise ValueError(
                f"The prompt in {where} holds the text {marker!r}, with which the model marks an image. "
                "Remove it, and place each image with a block {'type': 'image'}."
            )
        options = {"add_generation_prompt": True, **options}
        try:
            check_shown(chat, lambda one: processor.apply_chat_template(copy_of(one), **options), where)
            as_tensors = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
            processed = processor.apply_chat_template(copy_of(chat), **options | as_tensors)
        except (TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"The model's processor rejects the prompt in {where}: {error}") from error
        images = Images.of(processed)
        return images.token_ids, ((0, images),) if pictures_of(chat) else ()

    def encode_text(self, text: str, chat: Messages, options: Mapping[str, Any]) -> Images:
        """A piece of a conversation that is rendered already, with the pictures of these messages."""
        settings = {**options.get("processor_kwargs", {}), "add_special_tokens": False, "return_tensors": "pt"}
        return Images.of(self._loaded()[1](text=[text], images=[pictures_of(chat)], **settings))

    @property
    def markers(self) -> list[str]:
        names = ("image_token", "boi_token", "video_token")
        owners = self.processor, self.processor.tokenizer
        return [str(marker) for owner in owners for name in names if (marker := getattr(owner, name, None))]

    def _loaded(self) -> tuple[Any, Any]:
        """The processor, and a copy to work with. A tokenizer keeps the truncation of a reward's latest call."""
        with self._lock:
            if self._processors is None:
                assert self._load_processor is not None
                processor = self._load_processor()
                self._processors = processor, copy.deepcopy(processor)
            return self._processors


TEXT_ONLY = ImageReader(Opener(), None)


def check_shown(chat: Messages, render: Callable[[Messages], object], where: str) -> None:
    """Templates show images only in some roles, and a text model's template shows none."""
    whole = render(chat)
    for place, message in enumerate(chat):
        if not pictures_of([message]):
            continue
        bare = map_images([message], lambda _: None)
        if render([*chat[:place], *bare, *chat[place + 1 :]]) == whole:
            raise ValueError(
                f"The chat template leaves out the images of the {message['role']} message in {where}. "
                "Put them in a user's message, or use a template that shows them."
            )


def copy_of(chat: Messages) -> Messages:
    """Some processors change the messages that they are given."""
    return copy.deepcopy(chat, {id(picture): picture for picture in pictures_of(chat)})


def _text(block: Mapping[str, Any]) -> str:
    return str(block.get("text") or "")
