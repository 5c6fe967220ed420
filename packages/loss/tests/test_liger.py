import pytest
import torch
from loss_cases import DEVICE, assert_all_close, assert_matches_reference, logits_of, make_case, reference

import grpokit_loss as gl

pytest.importorskip("liger_kernel")


@pytest.mark.parametrize(
    "lengths", [(1,), (15,), (16,), (15, 1, 17), pytest.param((3, 40, 2, 2, 19), marks=pytest.mark.slow)]
)
def test_rows_may_fall_anywhere_across_blocks(lengths):
    assert_matches_reference(make_case(lengths, mask=len(lengths) > 3, off_policy=len(lengths) > 1), "liger")


@pytest.mark.parametrize("overwrite", [False, True])
def test_logits_are_overwritten_only_on_request(overwrite):
    case = make_case()
    logits = logits_of(case.hidden, case.head)
    before = logits.detach().clone()
    loss = gl.liger_grpo_loss(logits, case.batch, case.objective, overwrite_logits=overwrite).loss
    grad_logits, *grads = torch.autograd.grad(loss, [logits, *case.leaves])
    assert_all_close(grads, reference(case)[1])
    assert (grad_logits.data_ptr() == logits.data_ptr()) == overwrite
    assert torch.equal(logits, before) != overwrite


def test_check_names_what_is_missing(monkeypatch):
    gl.check_liger(gl.Objective(), DEVICE)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(gl.UnsupportedError, match="needs a CUDA GPU"):
        gl.check_liger(gl.Objective(), "cpu")
    monkeypatch.setattr("grpokit_loss._liger.find_spec", lambda name: None)
    with pytest.raises(gl.UnsupportedError, match="Install liger-kernel"):
        gl.check_liger(gl.Objective(), DEVICE)
