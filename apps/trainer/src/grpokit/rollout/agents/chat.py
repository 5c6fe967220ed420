"""A tool conversation in the model's own chat format: from replies to messages, and from tool results to tokens."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from jinja2 import TemplateError

from grpokit.data.images.processing import TEXT_ONLY, ImageReader, check_shown
from grpokit.data.replies import parse_reply
from grpokit.records import Messages
from grpokit.rollout.agents.notations import PROBE, PROBE_ARGUMENTS
from grpokit.rollout.agents.syntax import CallSyntax
from grpokit.rollout.agents.template import TRIAL, ToolTemplate, after_probe, schema_for
from grpokit.rollout.agents.tools import Call, Schema, as_text, shows_images
from grpokit_models import Images

Message = dict[str, Any]

_ANSWER = "ANSWER"  # a marker to find in a rendering
_THOUGHTS = {"<think>": "</think>", "<|channel>thought": "<channel|>"}  # Many templates leave them out of a rendering.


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
        between = template.before_result
        stop = self._stop.search(between)
        if not stop:
            raise ValueError(
                f"The model would not stop after a tool call: the chat template puts {between!r} between a call and "
                "its result, which holds no stop token. Add the token that ends a call to "
                "model.generation_config.eos_token_id."
            )
        self._call_end = between[: stop.start()]  # from a call's last value up to the stop token
        self._turn_end = stop[0]
        self._answer = template.render([{"role": "assistant", "content": _ANSWER}], prompt=False)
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
        if self._has_parser and (message := self._parse(ids, before, schemas)):
            calls = _calls_in(message)
            if calls is not None:
                return _with_calls(message, calls), calls

        while ids and ids[-1] in self._stop_ids.values():
            ids = ids[:-1]
        text = str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
        prompt_end = str(self._tokenizer.decode(list(before[-32:])))
        reasoning, content = _split_reasoning(text, prompt_end)
        calls = []
        if self._syntax:
            content, calls = self._syntax.split(content, schemas, finished)
        message = {"role": "assistant", "content": self._special.sub("", content)}
        if reasoning:
            message["reasoning_content"] = self._special.sub("", reasoning)
        return _with_calls(message, calls), calls

    def closing_tokens(self, ids: Sequence[int]) -> list[int]:
        """What a finished turn of calls lacks, if a stop string or another stop token than the template's ended it."""
        if ids[-1] in self._stop_token_ids:
            # A stop token that ends no answer announces the results, so no other can stand in for it.
            turn_end = self._stop_ids[self._turn_end]
            return [turn_end] if ids[-1] != turn_end and self._turn_end not in self._answer else []
        if not self._stop_strings:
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

    def _parse(self, ids: Sequence[int], before: Sequence[int], schemas: Sequence[Schema]) -> Message | None:
        message = parse_reply(self._tokenizer, ids, before, schemas)
        if message is None:
            return None
        # To a response template, the images that follow Gemma 4's results are the start of the reply.
        return {**message, "content": re.sub(rf"\A(?:{self._special.pattern})+", "", message["content"])}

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
        return after_probe(text).encode(errors="replace").decode()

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
        _, calls = syntax.split(self._turn([TRIAL]), [schema_for(TRIAL)], finished=True)
        if calls != [TRIAL]:
            return None
        return syntax

    def _turn(self, calls: Sequence[Call]) -> str:
        """A last turn that makes these calls, from where it departs from a plain answer up to its stop token."""
        text = self._template.exchange(calls, [])
        turn = text[_first_difference(text, self._answer) :]
        if stop := self._stop.search(turn):
            turn = turn[: stop.start()]
        return turn.rpartition("</think>")[2]


def _without(pattern: re.Pattern[str], block: dict[str, Any]) -> dict[str, Any]:
    return {**block, "text": pattern.sub(" ", str(block["text"]))} if "text" in block else block


def _first_difference(one: str, other: str) -> int:
    for index, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return index
    return 0


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    if not texts:
        return re.compile("(?!)")  # matches nothing
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)))


def _split_reasoning(text: str, before: str) -> tuple[str, str]:
    """A call that the model only thinks about must not run. The prompt may have opened the block."""
    for opener, closer in _THOUGHTS.items():
        if text.lstrip().startswith(opener) or before.rstrip().endswith(opener):
            reasoning, _, rest = text.lstrip().removeprefix(opener).partition(closer)
            return reasoning.strip(), rest.lstrip()
    return "", text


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
