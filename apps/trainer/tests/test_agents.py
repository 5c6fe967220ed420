"""Tools and environments through the trainer, with a model whose words are dictated."""

import asyncio
import copy
import functools

import pytest
import torch
from agent_parts import CHAT, Counter, add, builder, echo, results  # noqa: F401
from scripted import END, TEMPLATE, byte_tokenizer, call
from tiny import Recorder, logprobs, update_error


def test_the_update_is_the_plain_one_on_the_sampled_ids_without_tool_tokens(build, tmp_path):
    tokenizer = byte_tokenizer()
    encode = tokenizer.encode
    split = [*encode("o"), *encode("k" + call("add", a=1, b=2) + END)]
    assert encode(tokenizer.decode(split)) != split
    trainer = build(
        [[split, "3"], ["none"]], tools=[add], tokenizer=tokenizer, reward=Recorder(lambda _, ids: len(ids))
    )
    start = copy.deepcopy(trainer.model).double()
    trainer.train()

    result, answer = encode(f"\nt:3{END}\na:"), encode("3" + END)
    ids = [split + result + answer, encode("none" + END)]
    assert trainer.seen[0]["completion_ids"] == ids
    masks = [[1] * len(split) + [0] * len(result) + [1] * len(answer), [1] * len(ids[1])]
    rewards = torch.tensor([len(row) for row in ids], dtype=torch.float64)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    expected, prompt = copy.deepcopy(start), encode(f"[add]u:go{END}\na:")
    for row, mask, advantage in zip(ids, masks, advantages, strict=True):
        (
            advantage * (logprobs(expected, prompt, row, 1.0) * torch.tensor(mask)).sum() / sum(map(sum, masks))
        ).backward()
    with torch.no_grad():
        for weight in expected.parameters():
            weight += trainer.args.learning_rate * weight.grad
    assert update_error(trainer.model, expected, start) < 2e-5
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4

    trainer.save_model()
    byte_tokenizer().save_pretrained(tmp_path / "fresh")
    for path in (tmp_path / "fresh").iterdir():
        assert (tmp_path / path.name).read_text() == path.read_text(), path.name


def test_mistakes_become_messages_to_the_model(build):
    turns = [
        call("sub", a=1),
        call("add", a=1),
        call("add", a=1, b=[]),
        '<call>{"name": "add", "arguments": {"a": 1,}}</call>',
        '<call>{"name": "add", "arguments": [1, 2]}</call>',
        call("add", a="1", b=2),
        "<call>nonsense</call>",
    ]
    trainer = build([[turn, "bye"] for turn in turns], tools=[add])
    trainer.train()
    expected = ["not found", "missing 1 required", "unsupported operand", "malformed", "malformed"]
    for [result], words in zip(results(trainer), expected, strict=False):
        assert result.startswith("{'error': ")
        assert words in result
    assert results(trainer)[5:] == [["3"], []]
    assert [messages[-1]["content"] for messages in trainer.seen[0]["completions"]] == ["bye"] * 6 + turns[-1:]
    log = trainer.state.log_history[0]
    assert (log["tools/call_frequency"], log["tools/failure_frequency"]) == pytest.approx((6 / 7, 5 / 6))


def test_results_that_cannot_be_printed_or_encoded_do_not_end_the_run(build):
    def huge() -> int:
        """Give more digits than Python prints."""
        return 10**5000

    trainer = build(
        [[call("huge"), "a"], [call("add", a=["x"], b=[]), "b"], [call("echo", text="\ud800"), "c"]],
        tools=[huge, add, echo],
    )
    trainer.train()
    assert [result[:10] for [result] in results(trainer)] == ["{'error': ", "['x']", "\ud800"]
    assert [messages[-1]["content"] for messages in trainer.seen[0]["completions"]] == ["a", "b", "c"]


def test_async_tools_meet_on_one_lasting_loop_even_inside_another(build):
    barrier, loops = asyncio.Barrier(2), set()

    async def meet() -> str:
        """Wait for the other row."""
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), 5)
        return "met"

    scripts = [[call("meet") + call("add", a=1, b=1), "a"], ["later " + call("meet"), "b"]]
    trainer = build(scripts, tools=[meet, add], max_steps=2)

    async def notebook_cell():
        trainer.train()

    asyncio.run(notebook_cell())
    assert results(trainer) == [["met", "2"], ["met"]]
    assert len(loops) == 1


def test_an_environment_alone_gives_prompts_and_rewards(build):
    class Dealer(Counter):
        made = 0

        def __init__(self):
            self.number, Dealer.made = Dealer.made, Dealer.made + 1

        async def reset(self, **row):
            super().reset(**row)
            return [{"type": "text", "text": f"task {self.number}"}]

        async def get_reward(self):
            return self.total

    scripts = [[call("bump", by=2), call("bump", by=3), "a"], [call("bump", by=1), "b"]]
    trainer = build(scripts, rows=None, environment_factory=Dealer, max_steps=2)
    trainer.train()
    seen = trainer.seen[-1]
    assert seen["prompts"] == [[{"role": "user", "content": f"task {number}"}] for number in (0, 1)]
    assert [(one.total, one.resets) for one in seen["environments"]] == [(5, 2), (1, 2)]
    assert (Dealer.made, trainer.state.log_history[1]["rewards/Dealer/mean"]) == (2, 3)
    assert trainer.state.log_history[1]["sampling/sampling_logp_difference/max"] < 1e-4


def test_rows_choose_their_environment_and_need_no_prompt(build):
    class Quiz:
        def reset(self, prompt, **row):
            prompt[0]["content"] = "spoilt"
            return "?"

    rows = [{"environment": "count", "hint": "up"}, {"environment": "quiz", "prompt": CHAT}]
    scripts = [[call("bump", by=4), "a"], ["b"]]
    factories = {"count": Counter, "quiz": Quiz}
    trainer = build(scripts, rows, environment_factory=factories, per_device_train_batch_size=4)
    trainer.train()
    seen = trainer.seen[0]
    assert [prompt[0]["content"] for prompt in seen["prompts"]] == ["up", "up", "go?", "go?"]
    assert seen["environments"][0].row == {"hint": "up"}
    assert results(trainer) == [["4"], [], ["{'error': 'Tool bump not found.'}"], []]
    assert trainer.state.log_history[0]["rewards/Counter/mean"] == 2


def test_an_environment_without_tools_takes_any_template(build):
    class Silent:
        def reset(self, **row): ...
        def get_reward(self):
            return 1.5

    plain = byte_tokenizer("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    trainer = build(environment_factory=Silent, tokenizer=plain, reward=None)
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == 1.5
    assert "tools/call_frequency" not in trainer.state.log_history[0]


def undocumented(a: int): ...


def unhinted(a):
    """Do nothing."""


LONE = Counter()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [undocumented]}, "'undocumented' cannot be described.*no docstring"),
        ({"tools": [unhinted]}, "'unhinted' cannot be described.*missing a type hint"),
        ({"tools": [functools.partial(add, 1)]}, "Wrap it in a function"),
        ({"tools": [add, add]}, "Two tools are named 'add'"),
        ({"tools": add}, "Pass a list"),
        ({"tools": [add], "rows": [{"prompt": CHAT}, {"prompt": "go"}]}, "row 1 .* is text"),
        ({"tools": [add], "rows": [{"question": "go"}]}, "no 'prompt' column"),
        ({"tools": [add], "rows": [{"prompt": [{"role": "user", "content": "x" * 5000}]}]}, "room for 4096"),
        ({"tools": [add], "template": None}, "has none"),
        ({"tools": [add], "template": "{% for m in messages %}{{ m.content }}{% endfor %}"}, "leaves out tool calls"),
        ({"tools": [add], "template": TEMPLATE.replace(END, "")}, "would not stop after a tool call"),
        ({"tools": [add], "template": TEMPLATE.replace("tojson", "items | list")}, "tokenizer.response_template"),
        ({"tools": [add], "chat_template_kwargs": {"tools": []}}, "Remove that key"),
        ({"tools": [add], "max_tool_calling_iterations": -1}, "at least 0"),
        ({"environment_factory": Counter()}, "Pass the class itself"),
        ({"environment_factory": object}, "no reset method"),
        ({"environment_factory": Counter, "rows": None, "max_steps": -1}, "Set max_steps"),
        ({"environment_factory": {"a": Counter}, "rows": None}, "'environment' column"),
        ({"environment_factory": {"a": Counter}, "rows": [{"environment": "b"}]}, r"environment='b'.*\['a'\]"),
        ({"environment_factory": dict.fromkeys("ab", lambda: LONE)}, "same Counter twice"),
    ],
)
def test_refusals_at_construction(build, settings, message):
    tokenizer = byte_tokenizer(settings.pop("template", TEMPLATE))
    with pytest.raises((TypeError, ValueError), match=message):
        build(tokenizer=tokenizer, **settings)


@pytest.mark.parametrize(
    ("reset", "message"),
    [
        (lambda self: None, r"columns \['prompt'\].*\*\*kwargs"),
        (lambda self, **row: {"state": 1}, "returned a dict"),
        (lambda self, **row: [{"type": "image", "image": None}], "takes only text"),
    ],
)
def test_a_wrong_reset_is_explained(build, reset, message):
    trainer = build(environment_factory=type("Broken", (), {"reset": reset}))
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.train()
