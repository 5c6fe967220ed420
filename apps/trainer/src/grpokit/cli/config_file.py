"""Load a YAML config, within the limits."""

import io
from dataclasses import dataclass
from pathlib import Path

import yaml

from grpokit.data import limits
from grpokit.data.files.decoding import text_chunks
from grpokit.errors import FileError, UsageError

_TOO_LARGE = f"over the limit of {limits.CONFIG_CHARACTERS:,} characters"


@dataclass
class _Node:
    anchor: str | None
    size: int = 1  # with aliases written out
    depth: int = 0
    keys: dict[str, int] | None = None  # a mapping's, with their lines
    children: int = 0


def read_config(path: Path) -> tuple[dict[str, object], dict[str, int]]:
    """The settings, and the line of each."""
    most = 4 * limits.CONFIG_CHARACTERS + 4  # bytes, in the widest encoding
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from error
    too_large = f"{path} is {_TOO_LARGE} for a config. Data goes in a file named by dataset_name."
    if len(data) > most:
        raise UsageError(too_large)
    text = "".join(text_chunks(io.BytesIO(data), path, None, "Save it as UTF-8."))
    if len(text) > limits.CONFIG_CHARACTERS:
        raise UsageError(too_large)
    try:
        lines = _survey(text, path)
        settings = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{path} is not valid YAML: {cause}") from error
    if not isinstance(settings, dict | None):
        raise UsageError(f"{path} must hold `name: value` lines, and it holds a {type(settings).__name__}.")
    return settings or {}, lines


def _survey(text: str, path: Path) -> dict[str, int]:
    """Check the parser's events, before anything is built from them. Returns the lines of the top-level keys."""
    anchors: dict[str | None, _Node] = {}
    stack = [_Node(None)]
    node = _Node(None)
    total = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Node(event.anchor))
            if isinstance(event, yaml.MappingStartEvent):
                stack[-1].keys = {}
            if len(stack) - 1 > limits.DEPTH:
                raise FileError(path, line, limits.TOO_DEEP)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = stack.pop()
            node.depth += 1
            total += 1
        elif isinstance(event, yaml.ScalarEvent):
            node = _Node(event.anchor, size=len(event.value) + 1)
            total += node.size
            _note_key(stack[-1], event.value, path, line)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise FileError(path, line, f"*{event.anchor} names no anchor that ends above it. Write the value out.")
            node = anchors[event.anchor]
            total += node.size
        else:
            continue
        anchors[node.anchor] = node
        parent = stack[-1]
        parent.size += node.size
        parent.depth = max(parent.depth, node.depth)
        parent.children += 1
        if len(stack) - 1 + node.depth > limits.DEPTH:
            raise FileError(path, line, limits.TOO_DEEP)
        if total > limits.CONFIG_CHARACTERS:
            raise FileError(path, line, f"with its aliases written out, the config is {_TOO_LARGE}. Use fewer.")
    return node.keys or {}


def _note_key(parent: _Node, text: str, path: Path, line: int) -> None:
    if parent.keys is not None and parent.children % 2 == 0 and text != "<<":
        if text in parent.keys:
            raise FileError(path, line, f"{text!r:.60} is already set on line {parent.keys[text]}. Keep one.")
        parent.keys[text] = line
