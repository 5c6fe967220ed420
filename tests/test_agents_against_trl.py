"""TRL as an oracle for tools and environments, on the real chat templates that it ships."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from trl.chat_template_utils import add_response_schema

import grpokit
from apps.trainer.tests.scripted import SETTINGS, byte_tokenizer, dictate, encode_turns, model_for
from grpokit.rollout.agents.chat import ToolChat
from grpokit.rollout.agents.template import ToolTemplate
from grpokit.rollout.agents.tools import Call, describe

CHATML = ("<|im_end|>", "<|im_start|>")
STOPS = {
    "llama3_1": "<|eot_id|>",
    "glm4moe": "<|observation|>",
    "gptoss": "<|call|>",
    "gemma4": "<|tool_response>",
    "mistral_medium_3_5": "</s>",
    "deepseekv3_v5": "<\uff5cend▁of▁sentence\uff5c>",
}


def tokenizer_for(name):
    template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return byte_tokenizer(template, (STOPS[name],) if name in STOPS else CHATML)


def divide(a: int, b: int) -> float:
    """Divide.

    Args:
        a: Top.
        b: Bottom.
    """
    return a / b


async def repeat(text: str, times: int) -> str:
    """Repeat.

    Args:
        text: What.
        times: Count.
    """
    return text * times


class Tally:
    def reset(self, start, **row):
        self.total = start
        return f" Start at {start}."

    def bump(self, by: int) -> int:
        """Bump.

        Args:
            by: Step.
        """
        self.total += by
        return self.total

    def get_reward(self):
        return self.total


def qwen(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def llama(name, **arguments):
    return json.dumps({"name": name, "parameters": arguments})


TOOLS = {"tools": [divide, repeat]}
RUNS = {
    "qwen3": (
        TOOLS,
        {"max_tool_calling_iterations": 2, "max_completion_length": 420},
        [
            ["<think>\nHm.\n</think>\n\nSo.\n" + qwen("divide", a=1, b=2), "<think>\nYes.\n</think>\n\nHalf. "],
            [qwen("divide", a=1, b=0) + "\n" + qwen("repeat", text="ab", times="2"), qwen("other"), "Oh."],
            [qwen("divide", a=2, b=1), qwen("divide", a=3, b=1), qwen("divide", a=4, b=1)],  # The last is not run.
            [qwen("repeat", text="x", times=500)],  # The result does not fit.
            [qwen("repeat", text="x", times=260), "This answer is cut short by the length limit of the completion."],
            ["<tool_call>\nnonsense\n</tool_call>"],
        ],
    ),
    "llama3_1": (
        {"environment_factory": Tally},
        {"max_completion_length": 300},
        [[llama("bump", by=2), llama("bump", by=3), "Done."], [llama("bump", step=1), "Sorry."], ["No."]],
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_same_ids_messages_metrics_and_weights(tmp_path, monkeypatch, name):
    agent, settings, scripts = RUNS[name]
    tokenizer = tokenizer_for(name)
    start, seen = model_for(tokenizer), {}
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "Go."}], "start": 7}])
    shared = {**SETTINGS, "num_generations": len(scripts), "per_device_train_batch_size": len(scripts)}

    def build(library):
        def reward(prompts, completions, completion_ids, **_):
            seen[library] = copy.deepcopy((completion_ids, completions, prompts))
            return [sum(ids) % 7 for ids in completion_ids]

        args = library.GRPOConfig(str(tmp_path), **shared, **settings)
        return library.GRPOTrainer(copy.deepcopy(start), reward, args, rows, None, tokenizer_for(name), **agent)

    turns = [encode_turns(tokenizer, script) for script in scripts]
    later = [iter(script[1:]) for script in turns]

    def generate(prompt_ids, *args, **kwargs):
        if (length := seen.setdefault("prompt_length", len(prompt_ids[0]))) == len(prompt_ids[0]):
            return [list(script[0]) for script in turns], None, None
        opens = [[ids[length : length + len(script[0])] == script[0] for script in turns] for ids in prompt_ids]
        return [next(later[flags.index(True)]) for flags in opens], None, None

    ours, theirs = build(grpokit), build(trl)
    dictate(monkeypatch, tokenizer, scripts)
    monkeypatch.setattr(theirs, "_generate_single_turn", generate)
    ours.train()
    theirs.train()

    for mine, oracle in zip(seen[grpokit], seen[trl], strict=True):
        assert mine == oracle
    mine, oracle = ours.state.log_history[0], theirs.state.log_history[0]
    for key in [key for key in oracle if key.startswith(("tools/", "completions/", "reward"))]:
        assert mine[key] == pytest.approx(oracle[key], rel=1e-5), key
    before, ours, theirs = (
        torch.nn.utils.parameters_to_vector(m.parameters()) for m in (start, ours.model, theirs.model)
    )
    assert (ours - theirs).norm() < 1e-4 * (theirs - before).norm()


def edit(path: str, lines: list[int], force: bool) -> None:
    """Edit.

    Args:
        path: Where.
        lines: Which.
        force: Whether.
    """


@functools.cache
def chat_for(name):
    tokenizer = tokenizer_for(name)
    return tokenizer, ToolChat(ToolTemplate(tokenizer, {}), [tokenizer.eos_token_id])


def read(name, text, before="", finished=True):
    tokenizer, chat = chat_for(name)
    ids = tokenizer.encode(text + tokenizer.eos_token * finished)
    return chat.read_reply(ids, tokenizer.encode(before), describe([edit, divide]), finished)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_nothink", "olmo3_instruct", "lfm2_2_5", *STOPS]
)
def test_calls_are_read_and_results_written_as_the_template_has_them(name):
    tokenizer, _ = chat_for(name)
    calls = [Call("edit", {"force": True, "lines": [1, 2], "path": "12"}), Call("divide", {"a": 1, "b": 2})]
    calls = calls[:1] if name in ("llama3_1", "gptoss") else calls
    turn, results = {"role": "assistant", "content": "", "tool_calls": []}, []
    for tool, arguments in calls:
        function = {"name": tool, "arguments": json.dumps(arguments) if "deepseek" in name else arguments}
        turn["tool_calls"].append({"type": "function", "id": tool, "function": function})
        results.append({"role": "tool", "name": tool, "tool_call_id": tool, "content": f"result of {tool}"})
    render = functools.partial(tokenizer.apply_chat_template, tools=[edit, divide], add_generation_prompt=True)
    question = [{"role": "user", "content": "Go."}]
    prompt, whole = render(question, tokenize=False), render([*question, turn, *results], tokenize=False)
    assert whole.startswith(prompt)
    text, _, rest = whole.removeprefix(prompt).partition(tokenizer.eos_token)

    message, found = read(name, text, prompt)
    assert (found, message["content"].strip()) == (calls, "")
    assert chat_for(name)[1].result_tokens(results) == tokenizer.encode(rest)


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        (
            "qwen3",
            '<tool_call>{"arguments": {"a": "</tool_call>"}, "name": "x"}</tool_call>',
            [("x", {"a": "</tool_call>"})],
        ),
        ("qwen3", f"<think>{qwen('divide')}</think>No.", []),
        ("qwen3", '<tool_call>{"name": "divide", "args": {"a": 1}}</tool_call>', [("divide", None)]),
        ("qwen3", f'<tool_call>{{"name": "edit", "a}}</tool_call>{qwen("divide")}', [("edit", None), ("divide", {})]),
        ("llama3_1", '{"name": "Ada", "age": 36}', []),
        ("llama3_1", f"I could write {llama('divide', a=1)} here.", []),
        (
            "qwen3_coder",
            "<tool_call><function=edit><parameter=path>\n  x\n</parameter></function></tool_call>",
            [("edit", {"path": "  x"})],
        ),
        ("qwen3_coder", "<tool_call><function=edit><parameter=path>x</function></tool_call>", [("edit", None)]),
        (
            "lfm2_2_5",
            "<|tool_call_start|>[edit(path=')', force=true)]<|tool_call_end|>",
            [("edit", {"path": ")", "force": True})],
        ),
        ("lfm2_2_5", "<|tool_call_start|>[divide(a=len('x'))]<|tool_call_end|>", [("divide", None)]),
    ],
)
def test_replies_that_stray_from_the_template(name, text, calls):
    assert read(name, text)[1] == calls


def test_a_call_that_was_cut_off_is_text():
    text = qwen("divide", a=1)[:-15]
    assert read("qwen3", text, finished=False) == ({"role": "assistant", "content": text}, [])


def test_a_syntax_that_cannot_be_learnt_needs_a_response_template():
    tokenizer = add_response_schema(tokenizer_for("gemma4"))
    tokenizer.chat_template = tokenizer.chat_template.replace("-}}:{{-", "-}}={{-")
    ToolChat(ToolTemplate(tokenizer, {}), [tokenizer.eos_token_id])
    tokenizer.response_template = None
    with pytest.raises(ValueError, match=r"Set tokenizer\.response_template"):
        ToolChat(ToolTemplate(tokenizer, {}), [tokenizer.eos_token_id])
