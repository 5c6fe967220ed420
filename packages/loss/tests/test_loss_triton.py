"""What this package asks of Triton, and what it does where Triton cannot run."""

from pathlib import Path

import pytest
import torch

import grpokit_loss
from grpokit_loss._projection import _widens_in_the_matmul

harness = pytest.importorskip("triton_harness")

SCRIPT = """
import pytest, torch
from loss_cases import make_case, run
from test_gpu import test_low_precision_error_is_bounded_by_eagers as check
import grpokit_loss as gl

for dtype in (torch.bfloat16, torch.float16):
    check("auto", dtype, {"vocab": 151936})
check("logits-auto", torch.bfloat16, {"vocab": 151936})
case = make_case((3, 2))
assert gl.token_logprobs(case.hidden, case.head, case.batch.token_ids).logprobs.isfinite().all()
with pytest.raises(gl.UnsupportedError):
    gl.check_liger(case.objective)
with pytest.raises(gl.UnsupportedError, match="Use backend='torch'") as refusal:
    run(case, "triton")
print(refusal.value)
"""


def test_every_launch_fixes_fp_fusion():
    """Triton's default changes between releases, and the results' last bits with it."""
    settings = harness.fp_fusion_settings(grpokit_loss)
    assert set(settings.values()) == {"True"}, settings


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", ["t4", "no-compiler"])
def test_the_head_takes_torch_and_refuses_the_triton_backend(obstacle, tmp_path):
    harness.run_with_obstacle(obstacle, SCRIPT, Path(__file__).parent, tmp_path)


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [((7, 5), torch.bfloat16, False), ((7, 5), torch.float16, True), ((8, 0), torch.bfloat16, True)],
)
def test_out_dtype_is_used_only_where_torch_takes_it(monkeypatch, capability, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert _widens_in_the_matmul.__wrapped__(torch.device("cuda"), dtype) is expected
