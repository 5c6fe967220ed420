"""What this package asks of Triton, and what it does where Triton cannot run."""

from pathlib import Path

import pytest

import grpokit_packing

harness = pytest.importorskip("triton_harness")

SCRIPT = """
import torch
from transformers import AutoModelForCausalLM, Qwen2Config
from grpokit_packing import FusedLayers, pack, packed_attention, unsupported_reason

torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
config = Qwen2Config(vocab_size=64, num_hidden_layers=2, initializer_range=0.05, **sizes)
model = AutoModelForCausalLM.from_config(config).cuda()
prompt, *rows = torch.randint(64, (4, 70)).tolist()
batch = pack([prompt], [rows])[0].to("cuda")


def results(logits):
    logprobs = logits.float().log_softmax(-1).gather(1, batch.target_ids[:, None])
    gradients = torch.autograd.grad(logprobs.sum(), list(model.parameters()))
    return logprobs.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def unpacked():
    ids = torch.tensor([prompt + row[:-1] for row in rows], device="cuda")
    return results(model(input_ids=ids).logits[:, len(prompt) - 1 :].flatten(0, 1))


exact = unpacked()
with torch.autocast("cuda", torch.float16, cache_enabled=False):
    assert unsupported_reason(model) is None, unsupported_reason(model)
    fused, eager = FusedLayers(model), unpacked()
    with packed_attention(model), fused.active():
        ours = results(model(**batch.model_inputs(), logits_to_keep=batch.predictors).logits[0])
for actual, plain, expected in zip(ours, eager, exact):
    error, allowed = (actual - expected).norm(), (plain - expected).norm()
    assert error <= 1.5 * allowed, (error, allowed)  # Both are single draws of rounding noise.
print(fused.unsupported_reason)
"""


def test_every_launch_fixes_fp_fusion():
    """Triton's default changes between releases, and the results' last bits with it."""
    settings = harness.fp_fusion_settings(grpokit_packing)
    assert set(settings.values()) == {"True"}, settings


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", ["t4", "no-compiler"])
def test_packs_take_torch_and_stay_as_exact_as_eager(obstacle, tmp_path):
    harness.run_with_obstacle(obstacle, SCRIPT, Path(__file__).parent, tmp_path)
