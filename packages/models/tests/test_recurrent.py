"""Recurrent layers with their mixing handed over, against their own forward."""

import pytest
import torch

from grpokit_models import (
    FAMILIES,
    RECURRENCE_ARGUMENT,
    gated_delta_rule,
    reason_against_recurrent_layers,
    recurrent_layers,
    tiny_model,
)


def token_by_token(query, key, value, log_decay, beta, state):
    query, key = (heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt() for heads in (query, key))
    outputs = []
    for q, k, v, decay, strength in zip(query, key, value, log_decay.exp(), beta, strict=True):
        q, k = (heads.repeat_interleave(len(v) // len(heads), 0)[:, None] for heads in (q, k))
        state = decay[:, None, None] * state
        state = state + strength[:, None, None] * k.mT @ (v[:, None] - k @ state)
        outputs.append((q @ state)[:, 0] / k.shape[-1] ** 0.5)
    return torch.stack(outputs), state


@pytest.mark.parametrize("lengths", [[150, 1, 64], [2, 3] * 35 + [40]], ids=["long", "many"])
def test_the_delta_rule_and_its_gradient_match_a_loop_over_tokens(lengths):
    torch.manual_seed(0)
    shapes = [(215, 2, 5), (215, 2, 5), (215, 4, 3), (215, 4), (215, 4), (len(lengths), 4, 5, 3)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    # The last head forgets so fast that a chunk's decay underflows.
    inputs = [*leaves[:3], -leaves[3].exp() * torch.tensor([1e-3, 0.1, 1, 50]), leaves[4].sigmoid()]
    rows = map(token_by_token, *(one.split(lengths) for one in inputs), leaves[5])
    outputs, states = zip(*rows, strict=True)
    results = []
    for output, last in (gated_delta_rule(*inputs, lengths, leaves[5]), (torch.cat(outputs), torch.stack(states))):
        results.append(
            [output, last, torch.autograd.grad(output.sin().sum() + last.cos().sum(), leaves, retain_graph=True)]
        )
    torch.testing.assert_close(*results)


class OneText:
    def convolve(self, layer, x, weight, bias, *, silu):
        mixed = torch.conv1d(x.T, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight)).T[: len(x)]
        return torch.nn.functional.silu(mixed) if silu else mixed

    def delta_rule(self, layer, *inputs):
        return gated_delta_rule(*inputs, [len(inputs[0])])[0]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.recurrent])
def test_a_layer_computes_the_same_with_its_mixing_handed_over(name):
    model, tokens = tiny_model(name), torch.arange(70)[None] * 7 % 64
    assert reason_against_recurrent_layers(model) is None
    expected = model(tokens, use_cache=False).logits
    with recurrent_layers(model):
        assert reason_against_recurrent_layers(model) is None
        actual = model(tokens, use_cache=False, **{RECURRENCE_ARGUMENT: OneText()}).logits
        with pytest.raises(ValueError, match="where each text starts"):
            model(tokens, use_cache=False)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
    assert torch.equal(model(tokens, use_cache=False).logits, expected)


def test_a_patched_layer_is_not_taken_over():
    model = tiny_model("lfm2")
    model.model.layers[0].conv.forward = lambda hidden_states, **_: hidden_states
    assert "custom code" in reason_against_recurrent_layers(model)
