"""Grouped experts against their torch twin and the model's own."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpokit_models import ExpertWeights, Gate, Lora, Stacked, experts_modules, map_tensors, mix_experts, tiny_model
from grpokit_packing import GroupedExperts
from grpokit_packing.experts import function

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLAMPED = Gate(slope=1.702, shift=1.0, limit=0.8, interleaved=True)


def gradients(mix, dtype, width, inner, gate, rank):
    """The output, and the gradient of every tensor. The last expert has no token."""
    torch.manual_seed(0)
    leaves = []

    def random(*shape):
        return torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5

    def stacked(outputs, inputs):
        lora = Lora(random(5, rank, inputs), random(5, outputs, rank), 0.7) if rank else None
        if gate.interleaved:
            return Stacked(random(5, inputs, outputs).mT, random(5, outputs), lora)
        return Stacked(random(5, outputs, inputs), None, lora)

    def leaf(tensor):
        leaves.append(tensor.to(dtype).requires_grad_())
        return leaves[-1]

    weights = map_tensors(ExpertWeights(stacked(2 * inner, width), stacked(width, inner), gate), leaf)
    shares, routes = random(13, 4).softmax(-1).topk(3)
    out = mix(leaf(random(13, width) * width**0.5), routes, leaf(shares), weights)
    return out, *torch.autograd.grad(out, leaves, random(13, width).to(dtype))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("with_kernels", [False, True])
@pytest.mark.parametrize(
    "shape", [(16, 24, Gate(), 0), (16, 264, CLAMPED, 3), (7, 5, Gate(slope=1.6, cubic=0.07), 2)], ids=str
)
def test_the_output_and_every_gradient_match_the_twin(monkeypatch, with_kernels, shape):
    monkeypatch.setattr(function, "kernels_serve", lambda _: with_kernels)
    found = gradients(function.grouped_experts, torch.float32, *shape)
    for ours, exact in zip(found, gradients(mix_experts, torch.float64, *shape), strict=True):
        assert (ours - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_model_gets_the_gradient_of_its_own_experts(monkeypatch, family, lora):
    model = tiny_model(family)
    if lora:
        on_experts = ["experts.gate_up_proj", "experts.down_proj"]
        config = LoraConfig(r=3, target_modules=["q_proj"], target_parameters=on_experts, init_lora_weights=False)
        model = get_peft_model(model, config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def gradient():
        logits = model(input_ids=torch.arange(3, 21).view(2, 9), use_cache=False).logits
        return torch.cat([part.flatten() for part in torch.autograd.grad(logits.square().sum(), trained)])

    own, experts, calls = gradient(), GroupedExperts(model), []
    assert experts.unsupported_reason is None
    monkeypatch.setattr(
        "grpokit_packing.experts.grouped_experts", lambda *given: calls.append(1) or function.grouped_experts(*given)
    )
    with experts.active():
        grouped = gradient()
    assert len(calls) == len(experts_modules(model)) == 2
    assert (grouped - own).norm() < 1e-5 * own.norm()


def test_other_models_give_a_reason():
    altered = tiny_model("mixtral")
    for module in experts_modules(altered):
        module.act_fn = torch.nn.Tanh()
    assert "custom code" in GroupedExperts(altered).unsupported_reason
    assert "no experts" in GroupedExperts(tiny_model("llama")).unsupported_reason


def test_the_probe_notices_a_wrong_backward_pass(monkeypatch):
    right = function.rowwise.gate_backward
    monkeypatch.setattr(function.rowwise, "gate_backward", lambda grad, *others: right(1.1 * grad, *others))
    assert "their gradient is off" in GroupedExperts(tiny_model("mixtral")).unsupported_reason
