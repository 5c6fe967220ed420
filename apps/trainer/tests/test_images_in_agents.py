"""Images from tools and environments."""

import copy

import pytest
import torch
from scripted import SETTINGS, call, dictate
from tiny import Recorder, update_error
from vision import chat, logprobs, make_vlm, picture

from grpokit import GRPOConfig, GRPOTrainer
from grpokit.data.images.messages import pictures_of
from grpokit_generation import fallback, steps


def look(at: int):
    """Look.

    Args:
        at: Where.
    """
    if at == 9:
        return "nothing"
    return picture(at) if at == 1 else [{"type": "image", "image": picture(at)}, {"type": "text", "text": "<image>!"}]


class Room:
    made = 0

    def __init__(self):
        self.number = Room.made = Room.made + 1

    def reset(self, differs, **row):
        return [{"type": "image", "image": picture(2 * (self.number % 2) * differs)}, {"type": "text", "text": "see"}]


@pytest.fixture
def build(tmp_path, monkeypatch):
    def make(name, scripts, row, **settings):
        model, processor = make_vlm(name)
        agent = {key: settings.pop(key) for key in ("tools", "environment_factory") if key in settings}
        sizes = {"num_generations": len(scripts), "per_device_train_batch_size": len(scripts)}
        args = GRPOConfig(str(tmp_path), **SETTINGS | sizes | {"max_completion_length": 400} | settings)
        reward = Recorder(lambda prompt, ids: float(sum(ids) % 7))
        trainer = GRPOTrainer(model, reward, args, [row], None, processor, **agent)
        dictate(monkeypatch, processor.tokenizer, [*scripts, *later.pop()] if later else scripts)
        monkeypatch.setattr(fallback, "draw", steps.draw)
        return trainer, processor, reward

    later = make.later = []  # scripts for the calls of the sampler that follow images
    return make


def check_step(trainer, processor, reward, tools=None):
    """Against each whole conversation, rendered and processed anew."""
    start, members, score = copy.deepcopy(trainer.model), [], trainer.algorithm.scorer.advantages
    trainer.algorithm.scorer.__dict__["advantages"] = lambda groups: members.extend(score(groups)) or members
    trainer.train()
    [scored], [seen], expected = members, reward.calls, copy.deepcopy(start).eval()
    total = sum(member.written for member in scored.group.members)
    for at, member in enumerate(scored.group.members):
        whole = copy.deepcopy([*seen["prompts"][at], *seen["completions"][at]])
        ids = [*member.prompt_ids, *member.completion.token_ids]
        text = processor.apply_chat_template(whole, tools=tools).replace("<image>!", " !").removesuffix("<end>\n")
        inputs = processor(text=[text], images=[pictures_of(whole)], return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == ids[:-1]
        own = logprobs(expected, inputs, torch.zeros(1, 0, dtype=torch.long), list(member.completion.token_ids))
        written = torch.tensor(member.mask or [True] * len(own))
        assert (own - torch.tensor(member.completion.sampler_logprobs))[written].abs().max() < 2e-4
        (-scored.advantages[at] * own[written].sum() / total).backward()
    for weight in expected.parameters():
        if weight.grad is not None:
            weight.data -= trainer.args.learning_rate * weight.grad
    assert update_error(trainer.model, expected, start) < 5e-5
    return scored


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("qwen3_vl", None),
        ("gemma3", 0),
        *(pytest.param(one, None, marks=pytest.mark.slow) for one in ("qwen3_5", "qwen3_vl_moe", "idefics2")),
    ],
)
def test_tools_show_images(build, name, workers):
    scripts = [[call("look", at=9), call("look", at=2)], ["plain"]]
    build.later.append([[call("look", at=1)], ["done"]])
    row = {"prompt": chat(), "image": picture(0)}
    trainer, processor, reward = build(name, scripts, row, tools=[look], tool_workers=workers, router_aux_loss_coef=0)
    scored = check_step(trainer, processor, reward, [look])
    assert [len(member.images) for member in scored.group.members] == [3, 1]
    assert [one.tobytes() for one in pictures_of(scored.texts[0])] == [picture(2).tobytes(), picture(1).tobytes()]


@pytest.mark.parametrize(("most", "tokens", "images"), [(60, len(call("look", at=2)) + 1, 0), (90, 90, 1)])
def test_a_completion_keeps_its_cap_and_never_cuts_an_image(build, most, tokens, images):
    build.later.append([["x" * 80]])
    scripts = [[call("look", at=2)], ["plain"]]
    trainer, _, reward = build("qwen3_vl", scripts, {"prompt": chat()}, tools=[look], max_completion_length=most)
    trainer.train()
    [seen] = reward.calls
    assert (len(seen["completion_ids"][0]), len(pictures_of(seen["completions"][0]))) == (tokens, images)


@pytest.mark.parametrize("differs", [0, 1])
def test_an_environment_shows_images(build, differs):
    row = {"prompt": chat(), "differs": differs}
    scored = check_step(*build("qwen3_vl", [["ab"], ["c"], ["de"]], row, environment_factory=Room))
    assert len({id(member.images[0][1]) for member in scored.group.members}) == (3 if differs else 1)
