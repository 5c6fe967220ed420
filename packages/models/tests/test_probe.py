from unittest.mock import Mock

import pytest
import torch

from grpokit_models import Reference, exact_attention, probe_tokens, rounding_of, run_probe, tiny_model


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
@torch.no_grad()
def test_a_reference_tells_a_fault_from_rounding(family, precision):
    model = tiny_model(family).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    tokens = probe_tokens(model, 2, 9)
    with torch.autocast("cpu", enabled=precision == "autocast"), exact_attention(model):
        reference = Reference.measure(model, lambda: model(tokens).logits)
        other_positions = model(tokens, position_ids=2 * torch.arange(9)[None], attention_mask=torch.ones(2, 9)).logits
    exact = model.double()(tokens).logits
    assert reference.mismatch(exact) is None
    assert reference.mismatch(exact + 5) is None
    assert "rounding explains" in reference.mismatch(other_positions)
    assert reference.mismatch(exact.index_fill(1, torch.tensor([3]), torch.nan))


def test_rounding_is_that_of_the_coarsest_arithmetic():
    model = tiny_model("llama")
    assert rounding_of(model) == 2**-23
    with torch.autocast("cpu", torch.float16):
        assert rounding_of(model) == 2**-10
        model.lm_head.compute_dtype = torch.bfloat16  # as on a 4-bit layer
        assert rounding_of(model) == 2**-7


def test_a_probe_runs_in_eval_mode_and_an_error_becomes_its_reason():
    model = tiny_model("llama").train()
    model.lm_head.eval()
    modes = [module.training for module in model.modules()]
    assert run_probe(model, lambda: f"{model.model.training} {torch.is_grad_enabled()}") == "False False"
    assert "KeyError: 'cos'" in run_probe(model, Mock(side_effect=KeyError("cos")))
    with pytest.raises(torch.OutOfMemoryError):
        run_probe(model, Mock(side_effect=torch.OutOfMemoryError))
    assert [module.training for module in model.modules()] == modes
