"""The ways in which models write one tool call. Each learns its details from a chat template's rendering of `PROBE`."""

import ast
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from grpokit.rollout.agents.tools import Call

PROBE = Call("probe_tool", {"first_key": "first_value", "second_key": "second_value"})

# Reads the call that starts at an offset, and says where it ends. None if no call starts there.
Reader = Callable[[str, int], tuple[Call, int] | None]

_NAME = r"[\w.-]+"
_JSON = json.JSONDecoder(strict=False)  # Models put real line breaks into strings of code.
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


class Notation(NamedTuple):
    read: Reader
    start: int  # of the call in the rendering
    end: int


def find_notation(rendering: str) -> Notation | None:
    """The first notation that reads the probe back."""
    name = rendering.find(PROBE.name)
    candidates: list[tuple[Reader | None, int]] = [
        (partial(_read_object, _arguments_key(rendering)), rendering.rfind("{", 0, name)),
        (_read_python, name),
        (_read_name_then_json, name),
        (_tag_reader(rendering), name),
    ]
    for read, start in candidates:
        if read and start >= 0 and (found := read(rendering, start)) and found[0] == PROBE:
            return Notation(read, start, found[1])
    return None


def loosely(text: str) -> str:
    """A pattern for the text with any whitespace, or none, in place of its own."""
    return r"\s*".join(map(re.escape, text.split()))


def python_value(node: ast.expr) -> Any:
    class JsonConstants(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node

    return ast.literal_eval(JsonConstants().visit(node))


def _arguments_key(rendering: str) -> str:
    match = re.search(r'"(\w+)":\s*\{\s*"first_key"', rendering)
    return match[1] if match else "arguments"


def _read_object(key: str, text: str, start: int) -> tuple[Call, int] | None:
    """{"name": "add", "arguments": {"a": 1}}"""
    try:
        value, end = _JSON.raw_decode(text, start)
    except UNREADABLE:
        named = re.compile(rf'\{{\s*"name"\s*:\s*"({_NAME})"').match(text, start)
        return named and (Call(named[1], None), named.end())
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    if key not in value and value.keys() - {"name", "type", "id"}:
        return Call(value["name"], None), end
    return Call(value["name"], {} if value.get(key) is None else value[key]), end


def _read_name_then_json(text: str, start: int) -> tuple[Call, int] | None:
    """add[ARGS]{"a": 1}"""
    if not (head := re.compile(rf"({_NAME})[^{{]*").match(text, start)):
        return None
    try:
        arguments, end = _JSON.raw_decode(text, head.end())
    except UNREADABLE:
        return Call(head[1], None), head.end(1)
    return Call(head[1], arguments), end


def _read_python(text: str, start: int) -> tuple[Call, int] | None:
    """add(a=1)"""
    if not (head := re.compile(rf"({_NAME})\(").match(text, start)):
        return None
    for closing in re.compile(r"\)").finditer(text, head.end()):
        try:
            node = ast.parse(f"f({text[head.end() : closing.end()]}", mode="eval").body
        except UNREADABLE:
            continue
        try:
            if isinstance(node, ast.Call) and not node.args and all(keyword.arg for keyword in node.keywords):
                return Call(head[1], {word.arg: python_value(word.value) for word in node.keywords}), closing.end()
        except UNREADABLE:
            pass
        return Call(head[1], None), closing.end()
    return Call(head[1], None), head.end()


def _tag_reader(rendering: str) -> Reader | None:
    """add<key>a</key><value>1</value>, whatever the tags are called."""
    layout = rf"{PROBE.name}(.*?)first_key(.*?)first_value(\s*)(<[^>]+>)(.*?)second_key"
    if not (match := re.search(layout, rendering, re.DOTALL)):
        return None
    after_name, after_key, padding, close, before_key = match.groups()
    head = re.compile(rf"({_NAME})\s*{loosely(after_name.rstrip().removesuffix(before_key.strip()))}")
    opening = re.compile(rf"\s*{loosely(before_key)}")
    # Only the template's own padding goes, as indentation may be part of a value.
    leading, trailing = (f"(?:{re.escape(space)})?" for space in (after_key[len(after_key.rstrip()) :], padding))
    rest = re.compile(rf"({_NAME})\s*{loosely(after_key)}{leading}(.*?){trailing}{re.escape(close)}", re.DOTALL)

    def read(text: str, start: int) -> tuple[Call, int] | None:
        if not (name := head.match(text, start)):
            return None
        arguments, end = {}, name.end()
        while opened := opening.match(text, end):
            if not (argument := rest.match(text, opened.end())):
                return Call(name[1], None), end
            arguments[argument[1]], end = argument[2], argument.end()
        return Call(name[1], arguments), end

    return read
