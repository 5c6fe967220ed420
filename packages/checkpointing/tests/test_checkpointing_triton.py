"""What this package asks of Triton, and what it does where Triton cannot run."""

from pathlib import Path

import pytest

import grpokit_checkpointing

harness = pytest.importorskip("triton_harness")

SCRIPT = """
import torch
from grpokit_checkpointing import keep_master_weights
from grpokit_models import reason_against_triton

weight = torch.randn(3, 700, device="cuda").bfloat16().requires_grad_()
wide = weight.detach().float().requires_grad_()
ours, plain = keep_master_weights(torch.optim.AdamW([weight], fused=True)), torch.optim.AdamW([wide], fused=True)
for _ in range(3):
    weight.grad = torch.randn_like(weight)
    wide.grad = weight.grad.float()
    ours.step()
    plain.step()
assert torch.equal(ours.state[weight]["master_weight"], wide)
print(reason_against_triton(weight.device))
"""


def test_every_launch_fixes_fp_fusion():
    """Triton's default changes between releases, and the results' last bits with it."""
    settings = harness.fp_fusion_settings(grpokit_checkpointing)
    assert set(settings.values()) == {"True"}, settings


@pytest.mark.slow
def test_adamw_compiles_for_every_card(run_compiler, capability):
    printed = run_compiler(Path(__file__).with_name("compile_adamw.py"), capability)
    assert printed.split() == ["torch.int16", "torch.float32", "torch.float32"]


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", ["t4", "no-compiler"])
def test_adamw_takes_torchs_step(obstacle, tmp_path):
    harness.run_with_obstacle(obstacle, SCRIPT, Path(__file__).parent, tmp_path)
