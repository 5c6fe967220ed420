"""Chat messages whose content is a list of blocks, some of them images. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Block = dict[str, Any]

COLUMNS = ("images", "image")  # The first that a row has counts.
_IMAGE_TYPES = ("image", "image_url")
_UNREAD_TYPES = ("audio", "input_audio", "video", "video_url")
_ROLES = ("system", "user", "assistant", "tool")


def is_image(block: object) -> bool:
    return isinstance(block, Mapping) and block.get("type") in _IMAGE_TYPES


def is_media(block: object) -> bool:
    return isinstance(block, Mapping) and block.get("type") in _IMAGE_TYPES + _UNREAD_TYPES


def is_url(name: str) -> bool:
    return name.startswith("data:") or "://" in name[:16]


def blocks_of(chat: object) -> Iterator[Any]:
    for message in chat if isinstance(chat, list) else ():
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            yield from message["content"]


def has_media(chat: object) -> bool:
    return any(map(is_media, blocks_of(chat)))


def pictures_of(chat: object) -> list[Any]:
    """Of messages that `with_pictures` has made."""
    return [block["image"] for block in blocks_of(chat) if is_image(block) and "image" in block]


def source_of(block: Block) -> object:
    """In any of transformers' and OpenAI's spellings. None for a placeholder."""
    if isinstance(linked := block.get("image_url"), Mapping):
        return linked.get("url")
    if encoded := block.get("base64"):
        return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    given = (block.get(key) for key in ("image", "url", "path", "image_url"))
    return next((source for source in given if source is not None), None)


def column_images(row: Mapping[str, Any]) -> list[Any] | None:
    """None if the row has no such column."""
    for name in COLUMNS:
        if name in row:
            listed = row[name] if isinstance(row[name], list | tuple) else [row[name]]
            return [source for source in listed if source is not None]
    return None


def map_images(chat: Any, change: Callable[[Block], Block | None]) -> Any:
    """A copy in which `change` has replaced each image block, or dropped it by returning None."""
    if not any(map(is_image, blocks_of(chat))):
        return chat

    def changed(blocks: list[Any]) -> list[Any]:
        return [new for block in blocks if (new := change(block) if is_image(block) else block) is not None]

    return [
        {**one, "content": changed(one["content"])} if isinstance(one.get("content"), list) else one for one in chat
    ]


def with_pictures(
    chat: list[dict[str, Any]], sources: list[Any], open_image: Callable[[object, str], object], where: str
) -> list[dict[str, Any]]:
    """All content as blocks, and each image opened.

    `sources` fill the placeholders in order. Without placeholders, they go before the first user text that is a string.
    """
    places = sum(is_image(block) and source_of(block) is None for block in blocks_of(chat))
    structured = []
    for message in chat:
        if message["role"] not in _ROLES:
            raise ValueError(f"A message in {where} has the role {message['role']!r:.60}. Use {', '.join(_ROLES)}.")
        if isinstance(text := message.get("content"), str):
            added = len(sources) if message["role"] == "user" and not places else 0
            places += added
            message = {**message, "content": [*[{"type": "image"}] * added, {"type": "text", "text": text}]}
        structured.append(message)
    if places != len(sources):
        raise ValueError(
            f"The prompt in {where} has {places} image placeholders for {len(sources)} images in its columns. "
            "Give it a block {'type': 'image'} for each, or write the user's content as a string."
        )
    for block in blocks_of(structured):
        if not isinstance(block, Mapping) or block.get("type") in _UNREAD_TYPES:
            raise ValueError(f"There is {block!r:.60} in {where}. Only blocks of text and images are read: remove it.")
    supply, count = iter(sources), 0

    def opened(block: Block) -> Block:
        nonlocal count
        count += 1
        source = source_of(block)
        picture = open_image(next(supply) if source is None else source, f"Image {count} in {where}")
        return {"type": "image", "image": picture}

    return list(map_images(structured, opened))


def without_images(chat: Any) -> Any:
    """With a bare placeholder for each."""
    return map_images(chat, lambda _: {"type": "image"})


def flat_text(content: object) -> str:
    """A message's content for a person to read."""
    if not isinstance(content, list) or not all(isinstance(block, Mapping) for block in content):
        return str(content)
    return "".join(
        str(block["text"]) if block.get("type") == "text" else f"[{block.get('type')}] " for block in content
    )
