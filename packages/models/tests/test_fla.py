"""fla's kernels behind the delta rule, and transformers' own use of them."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from types import SimpleNamespace

import pytest
import torch

from grpokit_models import delta_rule, gated_delta_rule, reason_against_delta_kernels
from grpokit_models.torch_delta_rule import torch_delta_rule

needs_fla = pytest.mark.skipif(not list(distributions(name="fla-core")), reason="needs fla-core")


def right(inputs, lengths, states):
    output, states = torch_delta_rule(inputs, lengths, states)
    return output, states.clone()


def loses_the_states_gradient(inputs, lengths, states):
    return torch_delta_rule(inputs, lengths, 0.5 * (states + states.detach()))


def refuses(*_):
    raise RuntimeError("not on this GPU")


@pytest.fixture
def install(monkeypatch):
    def as_fla(rule):
        monkeypatch.setitem(sys.modules, "grpokit_models.fla_delta_rule", SimpleNamespace(fla_delta_rule=rule))

    monkeypatch.setattr(delta_rule, "reason_against_triton", lambda _: None)
    monkeypatch.setattr(delta_rule, "find_spec", lambda _: True)
    reason_against_delta_kernels.cache_clear()
    yield as_fla
    reason_against_delta_kernels.cache_clear()


def test_the_trial_passes_whatever_the_callers_modes(install):
    install(right)
    forgets = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), forgets:
        assert reason_against_delta_kernels(torch.device("cpu"), torch.bfloat16, (1, 8, 2, 8)) is None


@pytest.mark.parametrize(("rule", "reason"), [(loses_the_states_gradient, "gradient of state"), (refuses, "this GPU")])
def test_kernels_that_fail_the_trial_give_way_to_torch(install, rule, reason):
    install(rule)
    inputs = [*torch.rand(3, 5, 2, 8).bfloat16(), -torch.rand(5, 2), torch.rand(5, 2)]
    with pytest.warns(UserWarning, match=reason) as caught:
        results = [gated_delta_rule(*inputs, [2, 3]) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(results[0], torch_delta_rule(inputs, [2, 3], torch.zeros(2, 2, 8, 8)))


@needs_fla
@pytest.mark.gpu
@pytest.mark.parametrize("value_heads", [16, 32])
def test_the_kernels_serve_real_widths(value_heads):
    assert reason_against_delta_kernels(torch.device("cuda", 0), torch.bfloat16, (16, 128, value_heads, 128)) is None


ON_A_CPU = """
import torch, triton.language as tl, triton_harness
from fla.ops.common import chunk_delta_h
from grpokit_models import run_probe, tiny_model, without_failing_fla
from grpokit_models.delta_rule import _try_kernels

triton_harness.mend_interpreter()
# The interpreter's loop counters are plain integers, and fla casts them.
chunk_delta_h.range = lambda *bounds: (tl.full([], index, tl.int32) for index in range(*bounds))
reason = _try_kernels(torch.device("cpu"), torch.float16, (1, 128, 2, 128))
assert reason is None, reason

model, ids = tiny_model("qwen3_5_text").double(), torch.tensor([[3, 4, 5]])
assert len(without_failing_fla(model).entries) == 2
assert run_probe(model, lambda: None if model(ids).logits.isfinite().all() else "not finite") is None
with without_failing_fla(model).active():
    model(ids).logits.sum().backward()
    model.generate(ids, max_new_tokens=2)
"""


@needs_fla
@pytest.mark.slow
def test_the_kernels_pass_in_the_interpreter_and_stock_layers_run_without_them():
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", ON_A_CPU], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
