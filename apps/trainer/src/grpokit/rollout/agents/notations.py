"""The ways in which models write one tool call. Each learns its details from a chat template's rendering of `PROBE`."""

import ast
import json
import re
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from grpokit.rollout.agents.tools import Call

PROBE_ARGUMENTS = {"first_key": "first_value", "second_key": "second_value"}
PROBE = Call("probe_tool", PROBE_ARGUMENTS)
PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

_NAME = r"[\w.-]+"
_JSON = json.JSONDecoder(strict=False)  # Models put real line breaks into strings of code.
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class Parsed(NamedTuple):
    call: Call
    end: int  # the offset after the call, or after as much of it as could be parsed


class Notation(Protocol):
    def parse(self, text: str, start: int) -> Parsed | None:
        """The call that starts at that offset, if one does."""


@dataclass(frozen=True)
class JsonObject:
    """{"name": "add", "arguments": {"a": 1}}"""

    arguments_key: str

    @classmethod
    def learn(cls, rendering: str) -> "JsonObject":
        if match := re.search(r'"(\w+)":\s*\{\s*"first_key"', rendering):
            return cls(match[1])
        return cls("arguments")

    def parse(self, text: str, start: int) -> Parsed | None:
        try:
            value, end = _JSON.raw_decode(text, start)
        except PARSE_ERRORS:
            if head := re.compile(rf'\{{\s*"name"\s*:\s*"({_NAME})"').match(text, start):
                return _malformed(head[1], head.end())
            return None
        if not isinstance(value, dict) or not isinstance(value.get("name"), str):
            return None
        other_keys = value.keys() - {"name", "type", "id"}
        if other_keys and self.arguments_key not in other_keys:
            return _malformed(value["name"], end)
        arguments = value.get(self.arguments_key)
        if arguments is None:
            arguments = {}
        return Parsed(Call(value["name"], arguments), end)


class NameThenJson:
    """add[ARGS]{"a": 1}"""

    def parse(self, text: str, start: int) -> Parsed | None:
        head = re.compile(rf"({_NAME})[^{{]*").match(text, start)
        if not head:
            return None
        try:
            arguments, end = _JSON.raw_decode(text, head.end())
        except PARSE_ERRORS:
            return _malformed(head[1], head.end(1))
        return Parsed(Call(head[1], arguments), end)


class PythonCall:
    """add(a=1)"""

    def parse(self, text: str, start: int) -> Parsed | None:
        head = re.compile(rf"({_NAME})\(").match(text, start)
        if not head:
            return None
        for bracket in re.compile(r"\)").finditer(text, head.end()):
            try:
                node = ast.parse(f"f({text[head.end() : bracket.end()]}", mode="eval").body
            except PARSE_ERRORS:
                continue  # This bracket may be part of a value.
            return Parsed(Call(head[1], _keyword_arguments(node)), bracket.end())
        return _malformed(head[1], head.end())


@dataclass(frozen=True)
class BareKeys:
    """add{a:1,b:<quote>text<quote>}, whatever the quote is called. Nothing in a string is escaped."""

    token: re.Pattern[str]

    @classmethod
    def learn(cls, rendering: str) -> "BareKeys | None":
        match = re.search(r"first_key:(\S+)first_value\1", rendering)
        if not match:
            return None
        quote = re.escape(match[1])
        string = rf"{quote}(?P<string>.*?){quote}"
        json_string = r'"(?:\\.|[^"\\])*"'
        key = rf'(?<=[{{,])(?P<key>(?:(?!{quote})[^][{{}},:"])+)(?=:)'
        return cls(re.compile(rf"{string}|{json_string}|{key}|[][{{}},:]|[\w.+-]+|\s+", re.DOTALL))

    def parse(self, text: str, start: int) -> Parsed | None:
        head = re.compile(rf"({_NAME})\s*").match(text, start)
        if not head:
            return None
        as_json, depth, end = "", 0, head.end()
        while token := self.token.match(text, end):
            as_json += _as_json(token)
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            end = token.end()
            if depth <= 0:
                break
        try:
            return Parsed(Call(head[1], _JSON.decode(as_json)), end)
        except PARSE_ERRORS:
            return _malformed(head[1], head.end())


@dataclass(frozen=True)
class TaggedArguments:
    """add<key>a</key><value>1</value>, whatever the tags are called."""

    head: re.Pattern[str]  # captures the tool's name
    key_opener: re.Pattern[str]
    key_and_value: re.Pattern[str]

    @classmethod
    def learn(cls, rendering: str) -> "TaggedArguments | None":
        layout = rf"{PROBE.name}(.*?)first_key(.*?)first_value(\s*)(<[^>]+>)(.*?)second_key"
        match = re.search(layout, rendering, re.DOTALL)
        if not match:
            return None
        after_name, after_key, space_after_value, closing_tag, before_key = match.groups()
        name_end = after_name.rstrip().removesuffix(before_key.strip())
        # Only the template's own whitespace is stripped from a value, whose indentation may matter.
        space_before_value = after_key[len(after_key.rstrip()) :]
        value = f"(?:{re.escape(space_before_value)})?(.*?)(?:{re.escape(space_after_value)})?"
        key = rf"({_NAME})\s*{loose_pattern(after_key)}"
        return cls(
            head=re.compile(rf"({_NAME})\s*{loose_pattern(name_end)}"),
            key_opener=re.compile(rf"\s*{loose_pattern(before_key)}"),
            key_and_value=re.compile(key + value + re.escape(closing_tag), re.DOTALL),
        )

    def parse(self, text: str, start: int) -> Parsed | None:
        head = self.head.match(text, start)
        if not head:
            return None
        arguments = {}
        end = head.end()
        while opener := self.key_opener.match(text, end):
            argument = self.key_and_value.match(text, opener.end())
            if not argument:
                return _malformed(head[1], end)
            arguments[argument[1]] = argument[2]
            end = argument.end()
        return Parsed(Call(head[1], arguments), end)


def find_notation(rendering: str) -> tuple[Notation, int, int] | None:
    """The first notation that parses the probe, with the probe's start and end in the rendering."""
    name = rendering.find(PROBE.name)
    brace = rendering.rfind("{", 0, name)
    candidates: list[tuple[Notation | None, int]] = [
        (JsonObject.learn(rendering), brace),
        (PythonCall(), name),
        (NameThenJson(), name),
        (BareKeys.learn(rendering), name),
        (TaggedArguments.learn(rendering), name),
    ]
    for notation, start in candidates:
        if notation is None or start < 0:
            continue
        parsed = notation.parse(rendering, start)
        if parsed and parsed.call == PROBE:
            return notation, start, parsed.end
    return None


def loose_pattern(text: str) -> str:
    """A pattern for the text with any whitespace, or none, in place of its own."""
    return r"\s*".join(map(re.escape, text.split()))


def python_value(node: ast.expr) -> object:
    """The value of a Python literal, in which JSON's true, false and null are allowed too."""
    return ast.literal_eval(_JsonConstants().visit(node))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in _JSON_CONSTANTS:
            return ast.Constant(_JSON_CONSTANTS[node.id])
        return node


def _keyword_arguments(node: ast.expr) -> dict[str, object] | None:
    """None unless every argument of the call has a name and a literal value."""
    if not isinstance(node, ast.Call) or node.args:
        return None
    arguments = {}
    for keyword in node.keywords:
        if keyword.arg is None:
            return None
        try:
            arguments[keyword.arg] = python_value(keyword.value)
        except PARSE_ERRORS:
            return None
    return arguments


def _as_json(token: re.Match[str]) -> str:
    if token["string"] is not None:
        return json.dumps(token["string"])
    if token["key"] is not None:
        return json.dumps(token["key"].strip())
    if token[0] == "None":  # A template that has no case for it prints Python's word.
        return "null"
    return token[0]


def _malformed(name: str, end: int) -> Parsed:
    return Parsed(Call(name, None), end)
