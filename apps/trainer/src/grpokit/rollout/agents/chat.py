"""A tool conversation in the model's own chat format: from replies to messages, and from tool results to tokens."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import cycle
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from grpokit.data.prompts import ChatTemplate
from grpokit.records import Messages
from grpokit.rollout.agents.notations import PROBE
from grpokit.rollout.agents.syntax import CallSyntax
from grpokit.rollout.agents.tools import Call, Schema, as_text

_QUESTION, _ANSWER, _RESULT = "probe-question", "ANSWER", "probe-result"
_LAST_VALUE = PROBE.arguments["second_key"]
_TRIAL = Call("trial", {"text": "12", "count": 3})  # A syntax that was learnt from the probe must read this too.
_PROBE_RESULT = {"role": "tool", "name": PROBE.name, "content": _RESULT}
_OTHER_TEMPLATE = "Use a model that was trained to call tools, or set tokenizer.chat_template to a template for tools."


class ToolTemplate:
    """Renders small conversations, from which all else is learnt. The tokenizer is never changed."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]) -> None:
        if tokenizer.chat_template is None and "chat_template" not in template_kwargs:
            raise ValueError(f"Tools need a chat template, and the tokenizer has none. {_OTHER_TEMPLATE}")
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, {**template_kwargs, "tools": [_schema(PROBE), _schema(_TRIAL)]})
        try:
            text = self.exchange([PROBE], [_PROBE_RESULT])
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The chat template rejects a tool call ({error}). {_OTHER_TEMPLATE}") from error
        _, call, after = text.partition(_LAST_VALUE)
        if not call or _RESULT not in after:
            raise ValueError(f"The chat template leaves out tool {'results' if call else 'calls'}. {_OTHER_TEMPLATE}")

    def exchange(self, calls: Sequence[Call], results: Messages) -> str:
        """What follows a question: a turn of calls and, if they have results, those and the next turn's opening."""
        # Some templates pair results with calls by id, and some want ids of nine characters.
        ids = [f"call{index if results else 0:05}" for index in range(len(calls))]
        answers = [{**result, "tool_call_id": call_id} for result, call_id in zip(results, cycle(ids))]

        def render(write: Callable[[Any], Any]) -> str:
            entries = [
                {"type": "function", "id": call_id, "function": {"name": call.name, "arguments": write(call.arguments)}}
                for call, call_id in zip(calls, ids, strict=True)
            ]
            turn = {"role": "assistant", "content": "", "tool_calls": entries}
            return self.render([turn, *answers], prompt=bool(results))

        try:
            return render(dict)
        except TypeError:  # Some templates want the arguments as JSON text.
            return render(json.dumps)

    def render(self, messages: Messages, *, prompt: bool) -> str:
        chat = [{"role": "user", "content": _QUESTION}, *messages]
        text = self._template.apply(chat, tokenize=False, add_generation_prompt=prompt)
        return str(text).partition(_QUESTION)[2]


class ToolChat:
    def __init__(self, template: ToolTemplate, stop_token_ids: Collection[int]) -> None:
        self._template = template
        self._tokenizer = tokenizer = template.tokenizer
        added = tokenizer.added_tokens_decoder
        self._special = _any_of([token.content for token in added.values() if token.special])
        self._stops = {added[i].content: i for i in stop_token_ids if i in added}
        self._stop = _any_of(self._stops)
        between = template.exchange([PROBE], [_PROBE_RESULT]).partition(_LAST_VALUE)[2].partition(_RESULT)[0]
        if not self._stop.search(between):
            raise ValueError(
                f"The model would not stop after a tool call: the chat template puts {between!r} between a call and "
                "its result, which holds no stop token. Add the token that ends a call to "
                "model.generation_config.eos_token_id."
            )
        self._has_parser = "tool_calls" in (getattr(tokenizer, "response_template", None) or {}).get("fields", ())
        self._syntax = self._learn_syntax()
        if self._syntax is None and not self._has_parser:
            raise ValueError(
                f"The chat template writes tool calls in a form that grpokit cannot read: {self._turn([PROBE])!r}. "
                "Set tokenizer.response_template to a transformers response template with a 'tool_calls' field."
            )

    def read_reply(
        self, ids: Sequence[int], before: Sequence[int], schemas: Sequence[Schema], finished: bool
    ) -> tuple[dict[str, Any], list[Call]]:
        """One turn of the model as a message, and its calls. `before` holds every token that came before it."""
        if self._has_parser and (message := parse_reply(self._tokenizer, ids, before, schemas)):
            calls = _calls_in(message)
            if calls is not None:
                return _with_calls(message, calls), calls
        ids = ids[:-1] if ids[-1] in self._stops.values() else ids
        text = str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
        reasoning, text = _split_reasoning(text, str(self._tokenizer.decode(list(before[-16:]))))
        content, calls = self._syntax.split(text, schemas, finished) if self._syntax else (text, [])
        message = {"role": "assistant", "content": self._special.sub("", content)}
        if reasoning:
            message["reasoning_content"] = self._special.sub("", reasoning)
        return _with_calls(message, calls), calls

    def result_tokens(self, results: Messages) -> list[int]:
        """The tokens between the stop token of a turn and the model's next turn.

        They are cut from one rendering, so it does not matter if a template rewrites a turn once another follows it.
        """
        as_texts = [{**result, "content": as_text(result["content"])} for result in results]
        # A result's header may come from its call, so calls have the real names. The last one's arguments mark the cut.
        calls = [*(Call(result["name"], {}) for result in results[:-1]), Call(results[-1]["name"], PROBE.arguments)]
        try:
            text = self._template.exchange(calls, as_texts)
        except TemplateError:  # The model has made more calls than its template allows in a turn.
            text = self._template.exchange(calls[-1:], as_texts)
        # A tool may echo half a surrogate pair from the model's JSON, which tokenizers refuse.
        after = text.partition(_LAST_VALUE)[2].encode(errors="replace").decode()
        stop = self._stop.search(after)
        assert stop is not None
        # Encoded without the stop token in front, the text would count as the start of a sequence.
        ids = self._tokenizer.encode(after[stop.start() :], add_special_tokens=False)
        return ids[ids.index(self._stops[stop[0]]) + 1 :]

    def _learn_syntax(self) -> CallSyntax | None:
        try:
            two = self._turn([PROBE, PROBE])
        except TemplateError:  # Some allow one call a turn.
            two = None
        syntax = CallSyntax.learn(self._turn([PROBE]), two)
        proven = syntax and syntax.split(self._turn([_TRIAL]), [_schema(_TRIAL)], finished=True)[1] == [_TRIAL]
        return syntax if proven else None

    def _turn(self, calls: Sequence[Call]) -> str:
        """A last turn that makes these calls, from where it departs from a plain answer up to its stop token."""
        text = self._template.exchange(calls, [])
        plain = self._template.render([{"role": "assistant", "content": _ANSWER}], prompt=False)
        start = next((i for i, (ours, other) in enumerate(zip(text, plain, strict=False)) if ours != other), 0)
        stop = self._stop.search(text, start)
        return text[start : stop.start() if stop else None].rpartition("</think>")[2]


def _schema(call: Call) -> Schema:
    properties = {
        name: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
        for name, value in call.arguments.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": call.name, "description": "A tool.", "parameters": parameters}}


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _split_reasoning(text: str, before: str) -> tuple[str, str]:
    """A call that the model only thinks about must not run. The prompt may have opened the block."""
    if not (text.lstrip().startswith("<think>") or before.rstrip().endswith("<think>")):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), rest.lstrip()


def _calls_in(message: Mapping[str, Any]) -> list[Call] | None:
    """None if a response template has let through something that is not a call."""
    entries = message.get("tool_calls") or []
    functions = [entry.get("function", entry) if isinstance(entry, dict) else None for entry in entries]
    calls = [
        Call(function["name"], {} if function.get("arguments") is None else function["arguments"])
        for function in functions
        if isinstance(function, dict) and isinstance(function.get("name"), str)
    ]
    return calls if len(calls) == len(entries) else None


def _with_calls(message: dict[str, Any], calls: Sequence[Call]) -> dict[str, Any]:
    return {**message, "tool_calls": [call.as_entry() for call in calls]} if calls else message
