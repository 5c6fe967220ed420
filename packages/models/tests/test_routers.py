"""Reading routers, and recording and forcing their routes."""

import copy

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter

from grpokit_models import (
    Routers,
    UnsupportedError,
    forced_routes,
    read_router,
    read_routers,
    recorded_routes,
    tiny_config,
    tiny_model,
)

TOKENS = torch.tensor([[5, 9, 33, 2, 7], [8, 40, 12, 6, 3]])
RENORMALISED = [
    ("qwen3_moe", {"norm_topk_prob": True}, True),
    ("qwen3_moe", {"norm_topk_prob": False}, False),
    ("qwen2_moe", {}, False),
    ("qwen3_next", {}, True),
    ("qwen3_5_moe", {}, True),
    ("olmoe", {}, False),
    ("mixtral", {}, True),
    ("granitemoe", {}, True),
]


def with_gradient(model):
    model.zero_grad()
    logits = model(input_ids=TOKENS, use_cache=False).logits
    logits.square().mean().backward()
    return logits, [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize(("family", "settings", "renormalised"), RENORMALISED)
def test_forcing_a_models_own_routes_changes_nothing(family, settings, renormalised):
    model = tiny_model(family, **settings)
    routers = read_routers(model)
    assert routers.gating.renormalised is renormalised
    assert routers.gating.wide_weights is (family == "mixtral")
    with recorded_routes(routers) as passes:
        expected = with_gradient(model)
    [routes] = passes
    assert (routes.shape, routes.dtype) == ((10, 2, routers.gating.top_k), torch.uint8)
    with forced_routes(routers, routes):
        torch.testing.assert_close(with_gradient(model), expected)
    assert not any("forward" in vars(module) or module._forward_hooks for module in routers.modules)


@pytest.mark.parametrize("renormalised", [True, False])
def test_forced_experts_get_weights_from_the_present_logits(renormalised):
    routers = read_routers(tiny_model("qwen3_moe", norm_topk_prob=renormalised))
    router, hidden = routers.modules[1], torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    own_logits, _, own = router(hidden)
    worst = own_logits.topk(2, largest=False).indices
    with forced_routes(routers, torch.stack([own, worst], 1), torch.tensor([True, False, True])):
        _, weights, indices = router(hidden)
    assert torch.equal(indices, torch.stack([worst[0], own[1], worst[2]]))
    expected = own_logits.softmax(1).gather(1, indices)
    torch.testing.assert_close(weights, expected / expected.sum(1, keepdim=True) if renormalised else expected)


def test_gpt_oss_has_a_bias_and_many_experts_need_two_bytes():
    torch.manual_seed(0)
    router, hidden = GptOssTopKRouter(tiny_config("gpt_oss", num_local_experts=300)), torch.randn(9, 32)
    for weight in router.parameters():
        weight.data.normal_()
    routers = Routers((router,), read_router(router))
    with recorded_routes(routers) as passes:
        expected = router(hidden)
    assert passes[0].dtype == torch.int16
    assert passes[0].max() > 255
    with forced_routes(routers, passes[0]):
        torch.testing.assert_close(router(hidden), expected)


def test_routes_of_another_shape_are_refused():
    model = tiny_model("qwen3_moe")
    with forced_routes(read_routers(model), torch.zeros(9, 2, 2)), pytest.raises(ValueError, match=r"\(10, 2, 2\)"):
        model(TOKENS)


def patch_router(block):
    block.gate.forward = copy.deepcopy(block.gate).forward


def subclass_router(block):
    class ColderRouter(type(block.gate)):
        def forward(self, hidden):
            return super().forward(2 * hidden)

    block.gate.__class__ = ColderRouter


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (patch_router, "does not run transformers' own code"),
        (subclass_router, "ColderRouter does not run"),
        (lambda block: setattr(block, "forward", lambda hidden: hidden), "call a router module 1 times"),
        (lambda block: setattr(block.gate, "top_k", 1), "differ between its layers"),
    ],
)
def test_an_altered_router_is_reported(alter, reason):
    model = tiny_model("qwen3_moe")
    alter(model.model.layers[1].mlp)
    with pytest.raises(UnsupportedError, match=reason):
        read_routers(model)


def test_a_router_that_was_altered_after_its_reading_is_not_overridden():
    model = tiny_model("qwen3_moe")
    routers = read_routers(model)
    patch_router(model.model.layers[1].mlp)
    with pytest.raises(UnsupportedError, match="own code"), forced_routes(routers, torch.zeros(10, 2, 2)):
        model(TOKENS)


@pytest.mark.parametrize(("family", "reason"), [("llama", "no experts"), ("phimoe", "'phimoe' architecture")])
def test_other_models_are_reported(family, reason):
    with pytest.raises(UnsupportedError, match=reason):
        read_routers(tiny_model(family))


def test_a_stock_router_of_another_kind_is_reported():
    with pytest.raises(UnsupportedError, match="not a softmax over the highest logits"):
        read_router(tiny_model("phimoe").model.layers[0].mlp.router)
