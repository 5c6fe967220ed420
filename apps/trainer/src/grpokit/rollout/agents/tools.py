"""Describe tools to the model, and run the calls that it makes."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from grpokit.rollout.agents.waiting import resolved

Tool = Callable[..., Any]
Schema = dict[str, Any]


class Call(NamedTuple):
    name: str
    arguments: Any  # a dict, unless the model wrote something else; None if it could not be read at all

    def as_entry(self) -> dict[str, Any]:
        """The call as an entry of a message's `tool_calls`."""
        arguments = self.arguments if isinstance(self.arguments, dict) else {}
        return {"type": "function", "function": {"name": self.name, "arguments": arguments}}


class Outcome(NamedTuple):
    result: Any
    failed: bool = False


def describe(tools: Iterable[Tool]) -> list[Schema]:
    """The JSON schemas that a chat template shows to the model."""
    schemas: dict[str, Schema] = {}
    for tool in tools:
        if not (inspect.isfunction(tool) or inspect.ismethod(tool) or inspect.isfunction(inspect.unwrap(tool))):
            raise TypeError(f"The tool {tool!r:.80} is not a Python function or method. Wrap it in a function.")
        name = tool.__name__
        if name in schemas:
            raise ValueError(f"Two tools are named {name!r}, so the model could not tell them apart. Rename one.")
        try:
            schemas[name] = get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise ValueError(
                f"The tool {name!r} cannot be described to the model. Give it a type hint for each parameter, and a "
                f"docstring that explains each under 'Args:'. If it is a method of an environment and is not meant "
                f"as a tool, start its name with an underscore. Cause: {error}"
            ) from error
    return list(schemas.values())


def run_calls(calls: Sequence[tuple[Call, Mapping[str, Tool]]]) -> list[Outcome]:
    """Run each call on its own set of tools. Plain functions run in turn, then the async ones together."""
    return resolved([_start(call, tools) for call, tools in calls])


def _start(call: Call, tools: Mapping[str, Tool]) -> Outcome | Awaitable[Outcome]:
    if call.name not in tools:
        return _failure(f"Tool {call.name} not found.")
    if not isinstance(call.arguments, dict):
        return _failure(f"The arguments of {call.name} are malformed. Give each as a name with a value.")
    try:
        result = tools[call.name](**copy.deepcopy(call.arguments))  # Rewards read the arguments afterwards.
        return _finish(result) if inspect.isawaitable(result) else _success(result)
    except Exception as error:
        return _failure(error)


async def _finish(result: Awaitable[Any]) -> Outcome:
    try:
        return _success(await result)
    except Exception as error:
        return _failure(error)


def _success(result: Any) -> Outcome:
    """Printing can fail too, as it does for a huge integer."""
    return Outcome(result if isinstance(result, list) else str(result))


def _failure(cause: object) -> Outcome:
    return Outcome({"error": str(cause)}, failed=True)


def as_content(value: Any, source: str) -> str | list[dict[str, Any]]:
    """What a tool or an environment returned, as a message's content: text blocks as they are, and all else as text."""
    kinds = [block.get("type") if isinstance(block, dict) else None for block in value] if type(value) is list else []
    if media := [kind for kind in kinds if kind in ("image", "image_url", "audio", "video")]:
        raise ValueError(
            f"{source} returned a block of type {media[0]!r}, but only text models are supported. Return text."
        )
    is_blocks = kinds and all(kind == "text" and "text" in block for kind, block in zip(kinds, value, strict=True))
    return value if is_blocks else str(value)


def as_text(content: str | list[dict[str, Any]]) -> str:
    """Many chat templates of text models cannot read blocks."""
    return content if isinstance(content, str) else "".join(str(block["text"]) for block in content)
