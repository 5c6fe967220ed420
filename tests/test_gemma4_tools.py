"""Tool calls with each published version of Gemma 4's chat template, which is the oracle for the token ids."""

import copy
import functools
from pathlib import Path

import pytest
import trl
from trl.chat_template_utils import add_response_schema

from apps.trainer.tests.scripted import SETTINGS, byte_tokenizer, dictate, model_for
from apps.trainer.tests.vision import make_vlm, picture
from grpokit import GRPOConfig, GRPOTrainer
from grpokit.data.images.messages import pictures_of
from grpokit.rollout.agents.chat import ToolChat
from grpokit.rollout.agents.template import ToolTemplate
from grpokit.rollout.agents.tools import describe

END, HAND_OVER, Q = "<turn|>", "<|tool_response>", '<|"|>'
STOPS = ["<eos>", END, HAND_OVER]  # as in the checkpoints' generation_config.json
MARKERS = ["<|turn>", "<|tool_call>", "<tool_call|>", "<tool_response|>", "<|channel>", "<channel|>", "<|think|>", Q]
VERSIONS = ["gemma4", *(f"gemma4_v{number}" for number in range(2, 11))]
FIRST_RELEASES = ["gemma4_v2", "gemma4_v6"]  # They read results only from the assistant's own message.
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
QUESTION = [{"role": "user", "content": "Go."}]
both_parsers = pytest.mark.parametrize("response_template", [False, True], ids=["learnt", "response_template"])


def store(text: str, data: dict, rows: list[list[float]], flag: bool, limit: int | None = None) -> str:
    """Store.

    Args:
        text: A text.
        data: A record.
        rows: A table.
        flag: A switch.
        limit: A bound.
    """
    return repr((text, data, rows, flag, limit))


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Another.
    """
    return a + b


def look():
    """Look."""
    return [{"type": "text", "text": "Here."}, {"type": "image", "image": picture(1)}]


TOOLS = [store, add, look]
NESTED = {
    "data": {"a key": {"é-1": [{"x": None}, "None", ""]}, "empty": {}},
    "flag": False,
    "limit": None,
    "rows": [[1, -2.5], [], [1e-07]],
    "text": " def f():\n\treturn {a:\"\\n\", 'b':[1]}} <tool_call|>",
}


def template(version):
    return (Path(trl.__file__).parent / "chat_templates" / f"{version}.jinja").read_text(encoding="utf-8")


def tokenizer_for(version, response_template):
    tokenizer = byte_tokenizer(template(version), (*STOPS, *MARKERS))
    return add_response_schema(tokenizer) if response_template else tokenizer


@functools.cache
def chat_for(version, response_template):
    tokenizer = tokenizer_for(version, response_template)
    return tokenizer, ToolChat(ToolTemplate(tokenizer, {}), tokenizer.convert_tokens_to_ids(STOPS))


def call(text):
    return f"<|tool_call>call:{text}<tool_call|>"


def thought(text):
    return f"<|channel>thought\n{text}\n<channel|>"


def entry(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def with_ids(messages):
    """The template names a result after the call that has its id."""
    messages = copy.deepcopy(messages)
    calls = [one for message in messages for one in message.get("tool_calls", [])]
    results = [message for message in messages if message["role"] == "tool"]
    for number, (one, result) in enumerate(zip(calls, results, strict=True)):
        one["id"] = result["tool_call_id"] = str(number)
    return messages


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Train a step in which the model writes these turns. Returns that episode's messages and all its token ids."""

    def play(processor, turns, model=None, **settings):
        tokenizer = getattr(processor, "tokenizer", processor)
        model = model or model_for(tokenizer)
        model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(STOPS)
        sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 700}
        args = GRPOConfig(str(tmp_path), **SETTINGS, **sizes, **settings)
        rows = [{"prompt": QUESTION}]
        trainer = GRPOTrainer(model, lambda **_: [0.0, 1.0], args, rows, None, processor, tools=TOOLS)
        scored, score = [], trainer.algorithm.scorer.advantages
        vars(trainer.algorithm.scorer)["advantages"] = lambda groups: scored.extend(score(groups)) or scored
        ids = [tokenizer.encode(turn) for turn in turns]
        # After an image, the episode goes on as a new row.
        dictate(monkeypatch, tokenizer, [ids, [tokenizer.encode(f"No.{END}")], ids[1:]])
        trainer.train()
        member = scored[0].group.members[0]
        written = [token for token, counts in zip(member.completion.token_ids, member.mask, strict=True) if counts]
        assert written == [token for turn in ids for token in turn]
        return member.messages, [*member.prompt_ids, *member.completion.token_ids]

    return play


@both_parsers
@pytest.mark.parametrize("version", VERSIONS)
def test_typed_arguments_and_their_results_are_the_templates_own(version, response_template):
    tokenizer, chat = chat_for(version, response_template)
    turn = {"role": "assistant", "content": "", "tool_calls": [entry("store", **NESTED), entry("look")]}
    responses = [{"name": "store", "response": "one"}, {"name": "look", "response": ""}]
    render = functools.partial(tokenizer.apply_chat_template, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    whole = render([*QUESTION, {**turn, "tool_responses": responses}]).partition("<|turn>model\n")[2]
    text, _, rest = whole.partition(HAND_OVER)

    ids, before = tokenizer.encode(text + HAND_OVER), tokenizer.encode(render(QUESTION))
    message, calls = chat.read_reply(ids, before, describe(TOOLS), finished=True)
    assert repr(calls[0].arguments) == repr(NESTED)  # Equality would take 0 for False.
    assert (message["content"], message["tool_calls"]) == ("", turn["tool_calls"])
    results = [{"role": "tool", "name": one["name"], "content": one["response"]} for one in responses]
    assert chat.result_tokens(results) == tokenizer.encode(rest)


@both_parsers
@pytest.mark.parametrize(
    ("version", "thinking"),
    [
        ("gemma4_v5", True),
        ("gemma4_v10", False),
        *(
            pytest.param(version, thinking, marks=pytest.mark.slow)
            for version in VERSIONS
            for thinking in (False, True)
            if version not in FIRST_RELEASES and (version, thinking) not in [("gemma4_v5", True), ("gemma4_v10", False)]
        ),
    ],
)
def test_an_episode_equals_the_templates_rendering(play, version, thinking, response_template):
    tokenizer = tokenizer_for(version, response_template)
    first = call(f"store{{data:{{k:[{Q}v{Q}]}},flag:true,rows:[[0.5]],text:{Q}12{Q}}}") + call("add{a:1,b:2}")
    turns = [first + HAND_OVER, call("add{a:3,b:4}") + HAND_OVER, f"Seven.{END}"]
    thoughts = [None, None, None]
    if thinking and version in ("gemma4_v5", "gemma4_v10"):  # They open a thought after each result.
        thoughts = ["Hm.", "More.", "So."]
        turns = [thought("Hm.") + turns[0], f"More.\n<channel|>{turns[1]}", f"So.\n<channel|>{turns[2]}"]
    elif thinking:
        thoughts = ["Hm.", "More.", None]
        turns = [thought("Hm.") + turns[0], thought("More.") + turns[1], turns[2]]

    messages, ids = play(tokenizer, turns, chat_template_kwargs={"enable_thinking": thinking})
    stored = "('12', {'k': ['v']}, [[0.5]], True, None)"
    assert [message["content"] for message in messages] == ["", stored, "3", "", "7", "Seven."]
    assert [one.get("reasoning_content") or None for one in messages if one["role"] == "assistant"] == thoughts
    text = tokenizer.apply_chat_template(
        [*QUESTION, *with_ids(messages)], tools=TOOLS, enable_thinking=thinking, tokenize=False
    )
    # The larger models' templates put an empty thought in a prompt, and never in a conversation.
    if not thinking and VERSIONS.index(version) >= VERSIONS.index("gemma4_v6"):
        text = text.replace("<|turn>model\n", f"<|turn>model\n{EMPTY_THOUGHT}")
    assert [*ids, *tokenizer.encode("\n")] == tokenizer.encode(text)


@both_parsers
def test_the_first_release_has_results_within_the_models_turn(play, response_template):
    tokenizer = tokenizer_for("gemma4_v2", response_template)
    _, ids = play(tokenizer, [call("add{a:1,b:2}") + HAND_OVER, f"Three.{END}"])
    turn = {"role": "assistant", "content": "Three.", "tool_calls": [entry("add", a=1, b=2)]}
    turn["tool_responses"] = [{"name": "add", "response": "3"}]
    text = tokenizer.apply_chat_template([*QUESTION, turn], tools=TOOLS, tokenize=False)
    assert [*ids, *tokenizer.encode("\n")] == tokenizer.encode(text)


@both_parsers
@pytest.mark.parametrize(("end", "stop_strings"), [(END, None), ("", ["<tool_call|>"])])
def test_results_keep_their_marker_if_the_model_stops_without_it(play, end, stop_strings, response_template):
    tokenizer = tokenizer_for("gemma4_v5", response_template)
    turn = call("add{a:1,b:2}") + end
    messages, ids = play(tokenizer, [turn, f"Three.{END}"], generation_kwargs={"stop_strings": stop_strings})
    assert [message["content"] for message in messages] == ["", "3", "Three."]
    assert tokenizer.decode(ids).endswith(f"{turn}{HAND_OVER}response:add{{value:{Q}3{Q}}}<tool_response|>Three.{END}")


@both_parsers
@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (call('add{ a : 1, "b": 2 }'), [("add", {"a": 1, "b": 2})]),
        (call(f"add{{{Q}a{Q}:{Q}1{Q}}}"), [("add", {"a": 1})]),
        (call("other{}"), [("other", {})]),
        (call("add{a:1") + call("look{}"), [("add", None), ("look", {})]),
        (call(f"store{{text:{Q}open}}"), [("store", None)]),
        (call("add{a:one}"), [("add", None)]),
        (call("add{a:1}}"), [("add", None)]),
        (call("add(a=1)"), [("add", None)]),
        (call("add"), [("add", None)]),
        (call("add{a:" + "[" * 2000 + "]" * 2000 + "}"), [("add", None)]),
        (call("{a:1}"), []),
        (thought(call("look{}")), []),
        ("<|channel>thought\n" + call("look{}"), []),
        ("", []),
    ],
    ids=lambda value: str(value)[:50],
)
def test_replies_that_stray_from_the_template(text, calls, response_template):
    tokenizer, chat = chat_for("gemma4_v5", response_template)
    ids, before = tokenizer.encode(text + HAND_OVER), tokenizer.encode("<|turn>model\n")
    assert chat.read_reply(ids, before, describe(TOOLS), finished=True)[1] == calls


@both_parsers
def test_words_before_a_call_are_its_content(response_template):
    tokenizer, chat = chat_for("gemma4_v5", response_template)
    ids = tokenizer.encode(thought("Hm.") + "Let me see." + call("look{}") + HAND_OVER)
    message, _ = chat.read_reply(ids, tokenizer.encode("<|turn>model\n"), describe(TOOLS), finished=True)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Let me see.")


@both_parsers
def test_a_call_that_was_cut_off_does_not_run(response_template):
    tokenizer, chat = chat_for("gemma4_v5", response_template)
    ids, before = tokenizer.encode("<|tool_call>call:add{a:1,b:2"), tokenizer.encode("<|turn>model\n")
    assert chat.read_reply(ids, before, describe(TOOLS), finished=False)[1] == []


def test_a_model_that_would_not_hand_over_is_refused():
    tokenizer = tokenizer_for("gemma4_v5", False)
    with pytest.raises(ValueError, match="would not stop after a tool call"):
        ToolChat(ToolTemplate(tokenizer, {}), tokenizer.convert_tokens_to_ids(["<eos>", END]))


def vlm_for(version, response_template):
    model, processor = make_vlm("gemma4")
    processor.tokenizer.add_tokens([*STOPS, *MARKERS], special_tokens=True)
    processor.tokenizer.chat_template = template(version)
    if response_template:
        add_response_schema(processor.tokenizer)
    processor.chat_template = template(version).replace("<|image|>", processor.image_token)
    return model, processor


@both_parsers
@pytest.mark.parametrize("thinking", [False, True])
def test_a_result_shows_an_image(play, thinking, response_template):
    model, processor = vlm_for("gemma4_v5", response_template)
    turns = [call("look{}") + HAND_OVER, "So.\n<channel|>" * thinking + f"Noise.{END}"]
    messages, ids = play(processor, turns, model, chat_template_kwargs={"enable_thinking": thinking})
    assert messages[-1]["content"] == "Noise."
    whole = [*QUESTION, *with_ids(messages)]
    text = processor.apply_chat_template(whole, tools=TOOLS, enable_thinking=thinking)
    assert ids == processor(text=[text.removesuffix("\n")], images=[pictures_of(whole)])["input_ids"][0]
    assert processor.image_token_id in ids


@pytest.mark.parametrize("version", ["gemma4_v2", "gemma4_v3"])
def test_a_version_that_cannot_show_a_results_image_says_so(play, version):
    model, processor = vlm_for(version, False)
    with pytest.raises(ValueError, match="leaves out the images of the tool message"):
        play(processor, [call("look{}") + HAND_OVER], model)
