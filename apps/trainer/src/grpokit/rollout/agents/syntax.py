"""Find the tool calls in a reply, by what the chat template puts around them."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpokit.rollout.agents.notations import UNREADABLE, Reader, find_notation, loosely, python_value
from grpokit.rollout.agents.tools import Call, Schema


@dataclass(frozen=True)
class CallSyntax:
    """Calls stand in blocks: an opener, a call, more calls that each follow a separator, and a closer."""

    read: Reader
    opener: re.Pattern[str]
    separator: re.Pattern[str] | None
    closer: re.Pattern[str]
    marked: bool  # whether the opener is more than punctuation, which any answer might hold

    @classmethod
    def learn(cls, one: str, two: str | None) -> "CallSyntax | None":
        """From an assistant's turn that holds only the probe call, and one that holds it twice."""
        if (notation := find_notation(one)) is None:
            return None
        opener, call, closer = one[: notation.start], one[notation.start : notation.end], one[notation.end :]
        parts = (two or "").split(call)
        return cls(
            notation.read,
            re.compile(rf"\n?{loosely(opener)}\s*" if opener.strip() else rf"(?={re.escape(call[0])})"),
            re.compile(rf"\s*{loosely(parts[1])}\s*") if len(parts) == 3 else None,
            # A call with nothing around it must end the turn, or it could be a quotation.
            re.compile(rf"\s*{loosely(closer)}\s*" if (opener + closer).strip() else r"\s*\Z"),
            marked=any(map(str.isalpha, opener)),
        )

    def split(self, text: str, schemas: Sequence[Schema], finished: bool) -> tuple[str, list[Call]]:
        """The text outside the calls, and the calls."""
        parameters = {schema["function"]["name"]: schema["function"]["parameters"]["properties"] for schema in schemas}
        content, calls, kept, at = "", [], 0, 0
        while at < len(text) and (opened := self.opener.search(text, at)):
            block, end = self._block(text, opened.end(), parameters, finished)
            if block:
                content, kept = content + text[kept : opened.start()], end
                calls += [_typed(call, parameters.get(call.name, {})) for call in block]
            at = end if block else opened.start() + 1
        return content + text[kept:], calls

    def _block(self, text: str, start: int, known: Collection[str], finished: bool) -> tuple[list[Call], int]:
        calls: list[Call] = []
        end = start
        while found := self.read(text, start):
            call, after = found
            if call.arguments is None or not self._ends(text, after):
                # Either an attempt that deserves an error message, or text that only looks like a call or was cut off.
                if not finished or call.name not in known or not (self.marked or call.arguments is None):
                    break
                marks = [mark.search(text, after) for mark in (self.separator, self.closer) if mark is not None]
                after = min((mark.start() for mark in marks if mark and mark[0].strip()), default=len(text))
                call = Call(call.name, None)
            elif not (self.marked or call.arguments or call.name in known):
                break
            calls.append(call)
            end = after
            if not (separated := self.separator and self.separator.match(text, after)):
                break
            start = separated.end()
        closed = self.closer.match(text, end)
        return calls, closed.end() if closed else end

    def _ends(self, text: str, at: int) -> bool:
        return any(mark.match(text, at) for mark in (self.separator, self.closer) if mark is not None)


_TYPES = {"integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


def _typed(call: Call, parameters: Mapping[str, Any]) -> Call:
    """Tags hold every value as text, and models quote numbers in JSON too. The tool's schema tells what was meant."""
    if not isinstance(call.arguments, dict):
        return call
    return Call(call.name, {name: _cast(value, parameters.get(name, {})) for name, value in call.arguments.items()})


def _cast(value: Any, schema: Mapping[str, Any]) -> Any:
    declared = [option.get("type") for option in schema.get("anyOf", [schema])]
    kinds = [kind for entry in declared for kind in (entry if isinstance(entry, list) else [entry])]
    if not isinstance(value, str) or "string" in kinds:
        return value
    try:
        meant = python_value(ast.parse(value.strip(), mode="eval").body)
    except UNREADABLE:
        return value
    if meant is None:
        return None if schema.get("nullable") or "null" in kinds else value
    if "integer" in kinds and isinstance(meant, float) and meant.is_integer():
        return int(meant)
    return meant if any(isinstance(meant, _TYPES[kind]) for kind in kinds if kind in _TYPES) else value
