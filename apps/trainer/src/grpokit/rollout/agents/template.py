"""How a chat template writes tool calls and their results."""

import json
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from grpokit.data.chat_template import ChatTemplate
from grpokit.records import Messages
from grpokit.rollout.agents.notations import PROBE, PROBE_ARGUMENTS
from grpokit.rollout.agents.tools import Call, Schema, as_blocks

# Markers to find in a rendering.
_QUESTION = "probe-question"
_RESULT = "probe-result"
_LAST_VALUE = PROBE_ARGUMENTS["second_key"]

TRIAL = Call("trial", {"text": "12", "count": 3})  # A syntax that was learnt from the probe must parse this too.
_PROBE_RESULT = {"role": "tool", "name": PROBE.name, "content": _RESULT}
_OTHER_TEMPLATE = "Use a model that was trained to call tools, or set tokenizer.chat_template to a template for tools."


class ToolTemplate:
    """Renders small conversations, which show how the chat template writes calls and results.

    The tokenizer is never changed.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]) -> None:
        if tokenizer.chat_template is None and "chat_template" not in template_kwargs:
            raise ValueError(f"Tools need a chat template, and the tokenizer has none. {_OTHER_TEMPLATE}")
        self.tokenizer = tokenizer
        self.options = template_kwargs
        self._template = ChatTemplate(tokenizer, {**template_kwargs, "tools": [schema_for(PROBE), schema_for(TRIAL)]})
        self._results_within_turn = self._needs_results_within_turn()
        try:
            text = self.exchange([PROBE], [_PROBE_RESULT])
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The chat template rejects a tool call ({error}). {_OTHER_TEMPLATE}") from error
        if _LAST_VALUE not in text:
            raise ValueError(f"The chat template leaves out tool calls. {_OTHER_TEMPLATE}")
        # It runs from the last value of a call to the text of its result.
        self.before_result, result, _ = after_probe(text).partition(_RESULT)
        if not result:
            raise ValueError(f"The chat template leaves out tool results. {_OTHER_TEMPLATE}")

    def exchange(self, calls: Sequence[Call], results: Messages) -> str:
        """What follows a question: a turn of calls and, if they have results, those and the next turn's opening."""
        messages = _exchange(calls, results)
        if self._results_within_turn:
            messages = _within_turn(messages)
        try:
            return self.render(messages, prompt=bool(results))
        except TypeError:  # Some templates want the arguments as JSON text.
            as_json = [Call(call.name, json.dumps(call.arguments)) for call in calls]
            return self.render(_exchange(as_json, results), prompt=bool(results))

    def render(self, messages: Messages, *, prompt: bool) -> str:
        chat = [{"role": "user", "content": _QUESTION}, *messages]
        text = self._template.apply(chat, tokenize=False, add_generation_prompt=prompt)
        return str(text).partition(_QUESTION)[2]

    def _needs_results_within_turn(self) -> bool:
        """Gemma 4's first templates render a tool's message as a turn of its own, where the model expects none."""
        messages = _exchange([PROBE], [_PROBE_RESULT])
        try:
            within = self.render(_within_turn(messages), prompt=True)
            return _RESULT in within and within != self.render(messages, prompt=True)
        except (TemplateError, TypeError):
            return False


def _exchange(calls: Sequence[Call], results: Messages) -> Messages:
    # Some templates pair results with calls by id, and some want ids of nine characters.
    ids = [f"call{index:05}" for index in range(len(calls))]
    if not results:
        ids = ids[:1] * len(calls)  # Equal calls then give equal text, which shows the separator between them.
    entries = [
        {"type": "function", "id": call_id, "function": {"name": call.name, "arguments": call.arguments}}
        for call, call_id in zip(calls, ids, strict=True)
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": entries}
    answers = [{**result, "tool_call_id": call_id} for result, call_id in zip(results, cycle(ids))]
    return [turn, *answers]


def _within_turn(exchange: Messages) -> Messages:
    """The same exchange as one message. Its `tool_responses` cannot hold images."""
    turn, *results = exchange
    responses = []
    for result in results:
        text = "".join(block.get("text") or "" for block in as_blocks(result["content"]))
        responses.append({"name": result["name"], "response": text})
    return [{**turn, "tool_responses": responses}]


def after_probe(rendering: str) -> str:
    return rendering.partition(_LAST_VALUE)[2]


def schema_for(call: Call) -> Schema:
    """The schema of a tool that takes this call."""
    assert isinstance(call.arguments, dict)
    types = {str: "string", int: "integer"}
    properties = {
        name: {"type": types[type(value)], "description": "A value."} for name, value in call.arguments.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": call.name, "description": "A tool.", "parameters": parameters}}
