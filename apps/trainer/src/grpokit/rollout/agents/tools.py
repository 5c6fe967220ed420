"""Describe tools to the model, and run the calls that it makes."""

import asyncio
import copy
import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from PIL.Image import Image
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from grpokit.data.images.messages import is_image, is_media
from grpokit.rollout.agents.thread_checks import WrongThreadError
from grpokit.rollout.agents.waiting import LateError, await_within

Tool = Callable[..., object]
Schema = dict[str, Any]  # a JSON schema
Content = str | list[dict[str, Any]]  # of a message: text, or blocks of text and images


class Call(NamedTuple):
    name: str
    arguments: object  # a dict, unless the model wrote something else; None if they could not be parsed

    def as_entry(self) -> dict[str, object]:
        """The call as an entry of a message's `tool_calls`."""
        arguments = self.arguments if isinstance(self.arguments, dict) else {}
        return {"type": "function", "function": {"name": self.name, "arguments": arguments}}


class Outcome(NamedTuple):
    result: object
    failed: bool = False
    late: bool = False
    seconds: float = 0.0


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


def start_call(
    call: Call, tools: Mapping[str, Tool], invoke: Callable[[Tool, Mapping[str, object]], object]
) -> Outcome | Awaitable[object]:
    """The outcome of a sync tool, or what an async one returns."""
    if call.name not in tools:
        return _failure(f"Tool {call.name} not found.")
    if not isinstance(call.arguments, dict):
        return _failure(f"The arguments of {call.name} are malformed. Give each as a name with a value.")
    started = time.perf_counter()
    try:
        result = invoke(tools[call.name], copy.deepcopy(call.arguments))  # Rewards read the arguments afterwards.
        if inspect.isawaitable(result):
            return result
        outcome = _success(result)
    except WrongThreadError:
        raise
    except Exception as error:
        outcome = _failure(error)
    return outcome._replace(seconds=time.perf_counter() - started)


def finish_calls(
    started: Sequence[Outcome | Awaitable[object]], in_turn: Sequence[bool], timeout: float | None
) -> list[Outcome] | Awaitable[list[Outcome]]:
    """The outcomes of a turn's calls. Async ones run together, but those marked `in_turn` one after another."""
    outcomes = [one for one in started if isinstance(one, Outcome)]
    if len(outcomes) == len(started):
        return outcomes
    return _finish_all(started, in_turn, timeout)


async def _finish_all(
    started: Sequence[Outcome | Awaitable[object]], in_turn: Sequence[bool], timeout: float | None
) -> list[Outcome]:
    lock = asyncio.Lock()  # It is fair, so the calls keep their order.

    async def finish(one: Outcome | Awaitable[object], waits: bool) -> Outcome:
        if isinstance(one, Outcome):
            return one
        async with lock if waits else nullcontext():
            return await _finish(one, timeout)

    return await asyncio.gather(*map(finish, started, in_turn))


async def _finish(result: Awaitable[object], timeout: float | None) -> Outcome:
    started = time.perf_counter()
    try:
        outcome = _success(await await_within(result, timeout))
    except Exception as error:
        outcome = _failure(error)
    return outcome._replace(seconds=time.perf_counter() - started)


def _success(result: object) -> Outcome:
    if isinstance(result, list | Image) or is_media(result):
        return Outcome(result)
    return Outcome(str(result))  # This can raise too, as for a huge integer, and then counts as the tool's failure.


def _failure(cause: object) -> Outcome:
    return Outcome({"error": str(cause)}, failed=True, late=isinstance(cause, LateError))


def as_content(value: object, source: str) -> Content:
    """What a tool or an environment returned, as a message's content. All but blocks and pictures becomes text."""
    items: list[Any] = value if type(value) is list else [value]
    blocks: list[Any] = [{"type": "image", "image": item} if isinstance(item, Image) else item for item in items]
    if unread := [block["type"] for block in blocks if is_media(block) and not is_image(block)]:
        raise ValueError(f"{source} returned a block of type {unread[0]!r}. Return text or images.")
    if shows_images(blocks):
        return [one if is_image(one) or _is_text_block(one) else {"type": "text", "text": str(one)} for one in blocks]
    if items is value and items and all(map(_is_text_block, items)):
        return items
    return str(value)


def shows_images(content: Content) -> bool:
    return not isinstance(content, str) and any(map(is_image, content))


def as_blocks(content: Content) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content


def _is_text_block(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and "text" in block


def as_text(content: Content) -> str:
    """Many chat templates of text models cannot read blocks."""
    if isinstance(content, str):
        return content
    return "".join(str(block["text"]) for block in content)
