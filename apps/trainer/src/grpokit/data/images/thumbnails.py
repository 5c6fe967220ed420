"""Small copies of a conversation's images, for logs and for what outlives a step. Nothing here imports torch."""

import base64
import io
from typing import Any

from PIL import Image

from grpokit.data.images.messages import Block, blocks_of, is_image, map_images

PREFIX = "data:image/jpeg;base64,"
_SIDE = 256


def with_thumbnails(chat: Any) -> Any:
    """Each picture gives way to a `thumbnail`, which is a data URL."""
    return map_images(chat, _small)


def thumbnails_of(chat: object) -> list[str]:
    small = (_small(block) for block in blocks_of(chat) if is_image(block))
    return [block["thumbnail"] for block in small if "thumbnail" in block]


def as_picture(thumbnail: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(thumbnail.removeprefix(PREFIX))))


def _small(block: Block) -> Block:
    if not isinstance(picture := block.get("image"), Image.Image):
        return block
    scale = min(1, _SIDE / max(picture.size))
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    picture.resize(size, reducing_gap=2).convert("RGB").save(file := io.BytesIO(), "JPEG")
    return {"type": "image", "thumbnail": PREFIX + base64.b64encode(file.getvalue()).decode()}
