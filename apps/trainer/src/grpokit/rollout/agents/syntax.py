"""Find the tool calls in a reply, by what the chat template puts around them.

transformers' `parse_response` does this only for a tokenizer with a `response_template`, and cannot derive one from a
chat template. This module serves the other tokenizers.
"""

import ast
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from grpokit.rollout.agents.notations import PARSE_ERRORS, Notation, find_notation, loose_pattern, python_value
from grpokit.rollout.agents.tools import Call, Schema

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


@dataclass(frozen=True)
class CallSyntax:
    """Calls stand in blocks: an opener, a call, more calls that each follow a separator, and a closer."""

    notation: Notation
    opener: re.Pattern[str]
    separator: re.Pattern[str] | None
    closer: re.Pattern[str]
    tagged: bool  # whether the opener is more than punctuation, which any answer might hold

    @classmethod
    def learn(cls, one_call: str, two_calls: str | None) -> "CallSyntax | None":
        """From an assistant's turn that holds only the probe call, and one that holds it twice."""
        found = find_notation(one_call)
        if found is None:
            return None
        notation, start, end = found
        before, call, after = one_call[:start], one_call[start:end], one_call[end:]

        opener = rf"\n?{loose_pattern(before)}\s*"
        closer = rf"\s*{loose_pattern(after)}\s*"
        if not before.strip():
            opener = rf"(?={re.escape(call[0])})"
            if not after.strip():
                closer = r"\s*\Z"  # A call with nothing around it must end the turn, or it could be a quotation.

        separator = None
        if two_calls and two_calls.count(call) == 2:
            between = two_calls.split(call)[1]
            separator = re.compile(rf"\s*{loose_pattern(between)}\s*")
        return cls(notation, re.compile(opener), separator, re.compile(closer), tagged=any(map(str.isalpha, before)))

    def split(self, text: str, schemas: Sequence[Schema], finished: bool) -> tuple[str, list[Call]]:
        """The text outside the calls, and the calls."""
        parameters = {schema["function"]["name"]: schema["function"]["parameters"]["properties"] for schema in schemas}
        content = ""
        calls = []
        content_start = position = 0
        while position < len(text) and (opener := self.opener.search(text, position)):
            block, end = self._parse_block(text, opener.end(), parameters.keys(), finished)
            if not block:
                position = opener.start() + 1
                continue
            content += text[content_start : opener.start()]
            calls += [_cast_arguments(call, parameters.get(call.name, {})) for call in block]
            content_start = position = end
        return content + text[content_start:], calls

    def _parse_block(self, text: str, start: int, tools: Collection[str], finished: bool) -> tuple[list[Call], int]:
        """The calls of the block whose opener ends at `start`, and where that block ends."""
        calls = []
        end = start
        while parsed := self.notation.parse(text, start):
            call = parsed.call
            if call.arguments is not None and self._ends_call(text, parsed.end):
                if not (self.tagged or call.arguments or call.name in tools):
                    break
                calls.append(call)
                end = parsed.end
            elif finished and call.name in tools and (self.tagged or call.arguments is None):
                # A failed attempt at a call, which the model should get an error message for.
                calls.append(Call(call.name, None))
                end = self._next_delimiter(text, parsed.end)
            else:
                break  # The text only looks like a call, or was cut off.
            separator = self.separator and self.separator.match(text, end)
            if not separator:
                break
            start = separator.end()
        if closer := self.closer.match(text, end):
            end = closer.end()
        return calls, end

    @property
    def _delimiters(self) -> list[re.Pattern[str]]:
        return [pattern for pattern in (self.separator, self.closer) if pattern is not None]

    def _ends_call(self, text: str, position: int) -> bool:
        return any(delimiter.match(text, position) for delimiter in self._delimiters)

    def _next_delimiter(self, text: str, position: int) -> int:
        matches = [delimiter.search(text, position) for delimiter in self._delimiters]
        starts = [match.start() for match in matches if match and match[0].strip()]
        return min(starts, default=len(text))


def _cast_arguments(call: Call, parameters: dict[str, Schema]) -> Call:
    """Tags hold every value as text, and models quote numbers in JSON too. The tool's schema tells what was meant."""
    if not isinstance(call.arguments, dict):
        return call
    arguments = {name: _cast(value, parameters.get(name, {})) for name, value in call.arguments.items()}
    return Call(call.name, arguments)


def _cast(value: object, schema: Schema) -> object:
    types = _declared_types(schema)
    if not isinstance(value, str) or "string" in types:
        return value
    try:
        literal = python_value(ast.parse(value.strip(), mode="eval").body)
    except PARSE_ERRORS:
        return value
    if literal is None and (schema.get("nullable") or "null" in types):
        return None
    if "integer" in types and isinstance(literal, float) and literal.is_integer():
        return int(literal)
    if any(isinstance(literal, python_type) for name, python_type in _PYTHON_TYPES.items() if name in types):
        return literal
    return value


def _declared_types(schema: Schema) -> list[str]:
    types = []
    for option in schema.get("anyOf", [schema]):
        declared = option.get("type")
        if isinstance(declared, list):
            types += declared
        else:
            types.append(declared)
    return types
