"""Images on the engine and in packs, against each row alone in the model's own forward pass."""

import copy

import pytest
import torch
from test_registry import AS_PUBLISHED, gradient
from tiny_images import PLACEHOLDER, text_with

from grpokit_generation import Sampler, SamplingConfig
from grpokit_models import WRAPPERS, Images, stock_inputs, tiny_model, tower_modules
from grpokit_packing import pack, packed_attention, unsupported_reason

QUICK = ("qwen3_vl", "gemma3", "gemma4", "idefics3")
every_wrapper = pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in WRAPPERS]
)
CONFIG = SamplingConfig(max_new_tokens=6)


def build(name):
    model = tiny_model(name, **AS_PUBLISHED.get(name, {}))
    torch.manual_seed(0)
    for module in tower_modules(model):  # Some start at zero, and would hide the picture.
        for weight in module.parameters(recurse=False):
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def prompts_of(model):
    """Two with one text, one with two pictures, and one with none."""
    images = [text_with(model, 0), text_with(model, 2), text_with(model, 1, 4)]
    return [*(one.token_ids for one in images), (7, 3, 11)], [*(((0, one),) for one in images), ()]


def alone(model, prompt, row, placed):
    ids = torch.tensor([[*prompt, *row[:-1]]])
    with stock_inputs(model, ids, [placed]) as inputs:
        inputs = {name: one.to(model.dtype) if one.is_floating_point() else one for name, one in inputs.items()}
        logits = model(**inputs, use_cache=False).logits[0, -len(row) :]
    return logits.double().log_softmax(-1)[range(len(row)), row]


@every_wrapper
@pytest.mark.filterwarnings("error:Sampling goes on")
@pytest.mark.parametrize("engine", [True, False])
def test_sampled_logprobs(name, engine):
    model = build(name)
    prompts, images = prompts_of(model)
    config = CONFIG if engine else SamplingConfig(max_new_tokens=6, cache_implementation="dynamic")
    sampler = Sampler(model, config)
    groups = sampler.sample(prompts, 2, seeds=[0] * 4, images=images)
    assert (sampler.fallback_reason is None) == engine, sampler.fallback_reason
    assert groups[0][0].sampler_logprobs != groups[1][0].sampler_logprobs
    for prompt, placed, group in zip(prompts, images, groups, strict=True):
        for row in group:
            expected = alone(model, prompt, row.token_ids, placed)
            assert (torch.tensor(row.sampler_logprobs) - expected).abs().max() < 2e-4


@every_wrapper
def test_packed_gradient_with_images_in_prompts_and_completions(name, monkeypatch):
    model = build(name)
    assert unsupported_reason(model, text_with(model, 0)) is None
    monkeypatch.setattr(torch, "float32", torch.float64)
    monkeypatch.setattr(torch, "float", torch.float64)
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    model = model.double()
    prompts, of_prompts = prompts_of(model)
    result = text_with(model, 3)
    rows = [(6, PLACEHOLDER, 40), (8, *result.token_ids, 41, 42), (8, *result.token_ids), (4,)]
    images = [
        [(*placed, (len(prompt) + 1, result)) if len(row) > 3 else placed for row in rows]
        for prompt, placed in zip(prompts, of_prompts, strict=True)
    ]
    expected = torch.cat(
        [
            alone(model, prompt, row, placed)
            for prompt, group in zip(prompts, images, strict=True)
            for row, placed in zip(rows, group, strict=True)
        ]
    )
    [batch] = pack(prompts, [rows] * len(prompts), images=images)
    with packed_attention(model):
        logits = model(**batch.model_inputs(), logits_to_keep=batch.predictors).logits[0]
        found = logits.log_softmax(-1).gather(1, batch.target_ids[:, None])[:, 0]
        ours = gradient(model, found)
    assert (found - expected).norm() < 1e-11 * expected.norm()
    theirs = gradient(model, expected)
    assert (ours - theirs).norm() < 1e-10 * theirs.norm()


@pytest.mark.parametrize(("trained", "runs"), [(False, 0), (True, 2)])
def test_a_group_encodes_its_image_once_and_a_frozen_tower_never_again(trained, runs):
    model, calls = build("qwen3_vl"), []
    model.model.visual.requires_grad_(trained)
    sampler, first, images = Sampler(model, CONFIG), text_with(model, 0), text_with(model, 1)
    sampler.sample([first.token_ids], 1, seeds=[0], images=[((0, first),)])  # which is probed
    model.model.visual.register_forward_pre_hook(lambda *_: calls.append(1))
    [group] = sampler.sample([images.token_ids], 4, seeds=[0], images=[((0, images),)])
    assert len(calls) == 1
    [batch] = pack([images.token_ids], [[row.token_ids for row in group]], images=[[((0, images),)] * 4])
    with packed_attention(model):
        model(**batch.model_inputs()).logits.sum().backward()
    assert len(calls) == 1 + runs  # A trained tower's activations are computed again for its gradient.


def test_images_are_equal_by_their_content():
    model = build("gemma3")
    assert text_with(model, 0) == text_with(model, 0) == copy.deepcopy(text_with(model, 0)) != text_with(model, 2)


def test_images_that_do_not_fit_their_text_or_their_model_are_refused():
    model = build("gemma3")
    images, other = text_with(model, 0), text_with(model, 2)
    ids, placed = images.token_ids, ((0, images),)
    with pytest.raises(ValueError, match="does not hold the tokens"):
        Sampler(model, CONFIG).sample([ids[1:]], 1, seeds=[0], images=[placed])
    with pytest.raises(ValueError, match="no vision tower"):
        Sampler(tiny_model("llama"), CONFIG).sample([ids], 1, seeds=[0], images=[placed])
    with pytest.raises(ValueError, match="different images"):
        pack([ids], [[[1], [2]]], images=[[placed, ((0, other),)]])
    with pytest.raises(ValueError, match="no vision tower"), packed_attention(text := tiny_model("llama")):
        text(**pack([ids], [[[1]]], images=[[placed]])[0].model_inputs())
    with pytest.raises(ValueError, match="one text"):
        Images.of({"input_ids": [[1, 2]]})
