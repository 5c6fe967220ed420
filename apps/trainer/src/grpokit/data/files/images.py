"""The images that a data file's rows name or hold."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from grpokit.data.files.columns import Record, plain_name
from grpokit.data.images.messages import COLUMNS, Block, blocks_of, is_image, is_url, map_images, source_of


def sources_in(cell: object) -> list[object]:
    """A table's cell is empty for no image, and holds a JSON list for several."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            cell = json.loads(cell)
    sources = cell if isinstance(cell, list) else [cell]
    trimmed = (source.strip() if isinstance(source, str) else source for source in sources)
    return [source for source in trimmed if source is not None and source != ""]


class ImageCells:
    """Finds the images of rows: in the image column, and inside the prompt."""

    def __init__(self, prompt_column: str, image_column: str | None) -> None:
        self._prompt = plain_name(prompt_column)
        self._names = COLUMNS if image_column is None else [plain_name(image_column)]
        self._plain: Callable[[str], str] = cache(plain_name)

    def within(self, row: Record, folder: Path) -> Record:
        """With each relative path read from this folder."""
        return self.changed(row, lambda source: _within(source, folder))

    def holds_pixels(self, row: Record) -> bool:
        sources: list[object] = []
        self.changed(row, sources.append)
        return any(not isinstance(one, str) or one.startswith("data:") for one in sources)

    def changed(self, row: Record, change: Callable[[object], object]) -> Record:
        def in_block(block: Block) -> Block:
            source = source_of(block)
            return block if source is None else {"type": "image", "image": change(source)}

        changes: Record = {}
        for name, cell in row.items():
            if self._plain(name) in self._names:
                sources = list(map(change, sources_in(cell)))
                is_single = len(sources) < 2 and not isinstance(cell, list)
                changes[name] = next(iter(sources), None) if is_single else sources
            elif self._plain(name) == self._prompt and any(map(is_image, blocks_of(cell))):
                changes[name] = map_images(cell, in_block)
        return row | changes if changes else row


def _within(source: object, folder: Path) -> object:
    if isinstance(source, dict) and not source.get("bytes"):  # as `datasets` stores a path
        source = source.get("path")
    if not isinstance(source, str) or is_url(source):
        return source
    path = os.path.expanduser(source.replace("\\", "/"))  # A table may come from Windows.
    return os.path.abspath(folder / path)
