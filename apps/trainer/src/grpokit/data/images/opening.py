"""Open an image as people save it, and give the picture that a viewer would show. Nothing here imports torch."""

import io
import math
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import fsspec
import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from grpokit.data.images.messages import is_url

_FETCH_SECONDS = 30
_MOST_FETCHED = 2**28  # bytes
_LOADING = threading.Lock()  # Rows may share one picture that still reads from its file.


@dataclass(frozen=True)
class Opener:
    max_pixels: int | None = None  # A larger picture is scaled down.
    fetches: bool = False

    def open(self, source: object, subject: str) -> Image.Image:
        """An upright RGB copy of a picture, an array, a path, a URL, a file's bytes or what `datasets` stores."""
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path")
        name = f" ({os.fspath(source)!r:.200})" if isinstance(source, str | os.PathLike) else ""
        try:
            return self._capped(_as_rgb(self._upright(source)))
        except UnidentifiedImageError as error:
            cause = "it is damaged, or in a format that Pillow cannot read. Save it as JPEG or PNG"
            raise ValueError(f"{subject}{name} cannot be opened: {cause}.") from error
        except Exception as error:  # Pillow's decoders have many error types with no common base.
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise ValueError(f"{subject}{name} cannot be opened: {cause}. Fix or remove it.") from error

    def _upright(self, source: Any) -> Image.Image:
        if isinstance(source, Image.Image):
            with _LOADING:
                source.load()
            return ImageOps.exif_transpose(source)
        if hasattr(source, "__array__"):
            array = np.asarray(source)
            channels_first = array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4
            array = np.moveaxis(array, 0, 2) if channels_first else array
            return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
        with Image.open(self._file(source)) as picture:
            if picture.format == "EPS":  # Pillow would run it as a program.
                raise UnidentifiedImageError
            return ImageOps.exif_transpose(picture)

    def _file(self, source: object) -> Path | io.BytesIO:
        if isinstance(source, bytes):
            return io.BytesIO(source)
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"it is {source!r:.60}, where a picture, a path or a file's bytes belong")
        if not is_url(name := os.fspath(source)):
            return Path(name).expanduser()
        scheme = name.partition(":")[0].lower()
        if scheme not in ("data", "http", "https", "hf"):
            raise ValueError("only http, https, hf and data URLs are read")
        if scheme != "data" and not self.fetches:
            raise ValueError("URLs are fetched only with --fetch_image_urls (fetch_image_urls=True)")
        with fsspec.open(name) if scheme == "hf" else urlopen(name, timeout=_FETCH_SECONDS) as remote:
            content = remote.read(_MOST_FETCHED + 1)
        if len(content) > _MOST_FETCHED:
            raise ValueError(f"it is over the limit of {_MOST_FETCHED >> 20} MiB")
        return io.BytesIO(content)

    def _capped(self, picture: Image.Image) -> Image.Image:
        pixels = picture.width * picture.height
        if self.max_pixels is None or pixels <= self.max_pixels:
            return picture
        scale = math.sqrt(self.max_pixels / pixels)
        return picture.resize((max(1, int(picture.width * scale)), max(1, int(picture.height * scale))))


def _as_rgb(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16 bits to white, and show whatever colour lies under transparency."""
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range. Convert it to 8 or 16 bits a channel")
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    elif picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
