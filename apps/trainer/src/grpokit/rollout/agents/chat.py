"""A tool conversation in the model's own chat format: from replies to messages, and from tool results to tokens."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from grpokit.data.chat_template import ChatTemplate
from grpokit.data.images.processing import TEXT_ONLY, ImageReader, check_shown
from grpokit.data.replies import parse_reply
from grpokit.records import Messages
from grpokit.rollout.agents.notations import PROBE, PROBE_ARGUMENTS
from grpokit.rollout.agents.syntax import CallSyntax
from grpokit.rollout.agents.tools import Call, Schema, as_text, shows_images
from grpokit_models import Images

Message = dict[str, Any]

# Markers to find in a rendering.
_QUESTION = "probe-question"
_ANSWER = "ANSWER"
_RESULT = "probe-result"
_LAST_VALUE = PROBE_ARGUMENTS["second_key"]

_TRIAL = Call("trial", {"text": "12", "count": 3})  # A syntax that was learnt from the probe must parse this too.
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
        self._template = ChatTemplate(tokenizer, {**template_kwargs, "tools": [_schema(PROBE), _schema(_TRIAL)]})
        try:
            text = self.exchange([PROBE], [_PROBE_RESULT])
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The chat template rejects a tool call ({error}). {_OTHER_TEMPLATE}") from error
        if _LAST_VALUE not in text:
            raise ValueError(f"The chat template leaves out tool calls. {_OTHER_TEMPLATE}")
        if _RESULT not in _after_probe(text):
            raise ValueError(f"The chat template leaves out tool results. {_OTHER_TEMPLATE}")

    def exchange(self, calls: Sequence[Call], results: Messages) -> str:
        """What follows a question: a turn of calls and, if they have results, those and the next turn's opening."""
        try:
            return self.render(_exchange(calls, results), prompt=bool(results))
        except TypeError:  # Some templates want the arguments as JSON text.
            as_json = [Call(call.name, json.dumps(call.arguments)) for call in calls]
            return self.render(_exchange(as_json, results), prompt=bool(results))

    def render(self, messages: Messages, *, prompt: bool) -> str:
        chat = [{"role": "user", "content": _QUESTION}, *messages]
        text = self._template.apply(chat, tokenize=False, add_generation_prompt=prompt)
        return str(text).partition(_QUESTION)[2]


class ToolChat:
    """Parses the model's turns, and encodes the results of its calls."""

    def __init__(
        self,
        template: ToolTemplate,
        stop_token_ids: Collection[int],
        stop_strings: Sequence[str] = (),
        images: ImageReader = TEXT_ONLY,
    ) -> None:
        self._template = template
        self._images = images
        self._stop_token_ids = frozenset(stop_token_ids)
        self._stop_strings = stop_strings
        self._tokenizer = template.tokenizer
        added = self._tokenizer.added_tokens_decoder
        self._special = _any_of([token.content for token in added.values() if token.special])
        self._stop_ids = {added[token_id].content: token_id for token_id in stop_token_ids if token_id in added}
        self._stop = _any_of(self._stop_ids)
        between = _after_probe(template.exchange([PROBE], [_PROBE_RESULT])).partition(_RESULT)[0]
        stop = self._stop.search(between)
        if not stop:
            raise ValueError(
                f"The model would not stop after a tool call: the chat template puts {between!r} between a call and "
                "its result, which holds no stop token. Add the token that ends a call to "
                "model.generation_config.eos_token_id."
            )
        self._call_end = between[: stop.start()]  # from a call's last value up to the stop token
        self._turn_end = stop[0]
        response_template = getattr(self._tokenizer, "response_template", None) or {}
        self._has_parser = "tool_calls" in response_template.get("fields", ())
        self._syntax = self._learn_syntax()
        if self._syntax is None and not self._has_parser:
            raise ValueError(
                f"The chat template writes tool calls in a form that grpokit cannot read: {self._turn([PROBE])!r}. "
                "Set tokenizer.response_template to a transformers response template with a 'tool_calls' field."
            )

    def read_reply(
        self, ids: Sequence[int], before: Sequence[int], schemas: Sequence[Schema], finished: bool
    ) -> tuple[Message, list[Call]]:
        """One turn of the model as a message, and its calls. `before` holds every token that came before it."""
        if self._has_parser and (message := parse_reply(self._tokenizer, ids, before, schemas)):
            calls = _calls_in(message)
            if calls is not None:
                return _with_calls(message, calls), calls

        if ids[-1] in self._stop_ids.values():
            ids = ids[:-1]
        text = str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
        prompt_end = str(self._tokenizer.decode(list(before[-16:])))
        reasoning, content = _split_reasoning(text, prompt_end)
        calls = []
        if self._syntax:
            content, calls = self._syntax.split(content, schemas, finished)
        message = {"role": "assistant", "content": self._special.sub("", content)}
        if reasoning:
            message["reasoning_content"] = self._special.sub("", reasoning)
        return _with_calls(message, calls), calls

    def closing_tokens(self, ids: Sequence[int]) -> list[int]:
        """The rest of the template's end of a call and of the turn, if a stop string has ended this finished turn."""
        if not self._stop_strings or ids[-1] in self._stop_token_ids:
            return []
        text = str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
        rest = ""
        for string in self._stop_strings:
            if string in text and string in self._call_end:
                overhang = text.rpartition(string)[2]
                rest = self._call_end.rpartition(string)[2].removeprefix(overhang)
        return self._tokens_after_stop(self._turn_end + rest + self._turn_end)

    def result_tokens(self, results: Messages) -> list[int]:
        """The tokens between the stop token of a turn and the model's next turn."""
        return self._tokens_after_stop(self._rendered(results))

    def opened(self, results: Messages) -> Messages:
        """Results with images, which may have come as paths or bytes."""
        return self._images.messages(results, {}, "a tool's result")

    def result_images(self, results: Messages) -> Images:
        """The same tokens, for results that have been opened."""
        unmarked = _any_of(self._images.markers)  # A tool may echo what the model wrote.
        results = [
            {**result, "content": [_without(unmarked, block) for block in result["content"]]} for result in results
        ]
        check_shown(results, self._rendered, "a tool's result")
        text, stop_id = self._from_stop(self._rendered(results))
        images = self._images.encode_text(text, results, self._template.options)
        return images.part(images.token_ids.index(stop_id) + 1)

    def _rendered(self, results: Messages) -> str:
        """Cut from one rendering, so it does not matter if a template rewrites a turn once another follows it."""
        results = [
            one if shows_images(one["content"]) else {**one, "content": as_text(one["content"])} for one in results
        ]
        # A result's header may come from its call, so calls have the real names. The last one's arguments mark the cut.
        calls = [Call(result["name"], {}) for result in results[:-1]]
        calls.append(Call(results[-1]["name"], PROBE_ARGUMENTS))
        try:
            text = self._template.exchange(calls, results)
        except TemplateError:  # The model has made more calls than its template allows in a turn.
            text = self._template.exchange(calls[-1:], results)
        # A tool may echo half a surrogate pair from the model's JSON, which tokenizers refuse.
        return _after_probe(text).encode(errors="replace").decode()

    def _tokens_after_stop(self, text: str) -> list[int]:
        text, stop_id = self._from_stop(text)
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return ids[ids.index(stop_id) + 1 :]

    def _from_stop(self, text: str) -> tuple[str, int]:
        """Encoded without the stop token in front, a text would count as the start of a sequence."""
        stop = self._stop.search(text)
        assert stop is not None
        return text[stop.start() :], self._stop_ids[stop[0]]

    def _learn_syntax(self) -> CallSyntax | None:
        try:
            two_calls = self._turn([PROBE, PROBE])
        except TemplateError:  # Some templates allow one call a turn.
            two_calls = None
        syntax = CallSyntax.learn(self._turn([PROBE]), two_calls)
        if syntax is None:
            return None
        _, calls = syntax.split(self._turn([_TRIAL]), [_schema(_TRIAL)], finished=True)
        if calls != [_TRIAL]:
            return None
        return syntax

    def _turn(self, calls: Sequence[Call]) -> str:
        """A last turn that makes these calls, from where it departs from a plain answer up to its stop token."""
        text = self._template.exchange(calls, [])
        answer = self._template.render([{"role": "assistant", "content": _ANSWER}], prompt=False)
        turn = text[_first_difference(text, answer) :]
        if stop := self._stop.search(turn):
            turn = turn[: stop.start()]
        return turn.rpartition("</think>")[2]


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


def _without(pattern: re.Pattern[str], block: dict[str, Any]) -> dict[str, Any]:
    return {**block, "text": pattern.sub(" ", str(block["text"]))} if "text" in block else block


def _after_probe(rendering: str) -> str:
    return rendering.partition(_LAST_VALUE)[2]


def _first_difference(one: str, other: str) -> int:
    for index, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return index
    return 0


def _schema(call: Call) -> Schema:
    """The schema of a tool that takes this call."""
    assert isinstance(call.arguments, dict)
    types = {str: "string", int: "integer"}
    properties = {
        name: {"type": types[type(value)], "description": "A value."} for name, value in call.arguments.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": call.name, "description": "A tool.", "parameters": parameters}}


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    if not texts:
        return re.compile("(?!)")  # matches nothing
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)))


def _split_reasoning(text: str, before: str) -> tuple[str, str]:
    """A call that the model only thinks about must not run. The prompt may have opened the block."""
    if not (text.lstrip().startswith("<think>") or before.rstrip().endswith("<think>")):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), rest.lstrip()


def _calls_in(message: Message) -> list[Call] | None:
    """None if a response template has let through something that is not a call."""
    calls = []
    for entry in message.get("tool_calls") or []:
        if not isinstance(entry, dict):
            return None
        function = entry.get("function", entry)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return None
        arguments = function.get("arguments")
        if arguments is None:
            arguments = {}
        calls.append(Call(function["name"], arguments))
    return calls


def _with_calls(message: Message, calls: Sequence[Call]) -> Message:
    if not calls:
        return message
    return {**message, "tool_calls": [call.as_entry() for call in calls]}
