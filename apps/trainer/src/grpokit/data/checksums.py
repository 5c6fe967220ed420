"""A checksum of prompts and images that is the same in every process."""

import json
import zlib

from PIL import Image


def checksum_of(values: object) -> int:
    return zlib.crc32(json.dumps(values, default=_stand_in, skipkeys=True).encode())


def _stand_in(value: object) -> object:
    """The text of a picture holds its address, and not its pixels."""
    if isinstance(value, Image.Image):
        return zlib.crc32(value.tobytes())
    return zlib.crc32(value) if isinstance(value, bytes) else str(value)
