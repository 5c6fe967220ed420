import subprocess
import sys

import pytest
import torch

import grpokit_loss as gl

IDS, ONE = torch.zeros(3, dtype=torch.int64), torch.ones(1)
HIDDEN, HEAD, BATCH = torch.ones(3, 4), gl.Head(torch.ones(5, 4)), gl.LossBatch(IDS, (3,), ONE, ONE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gl.Objective(loss_type="ppo"), "loss_type='ppo'.*'dapo'"),
        (lambda: gl.Objective(loss_type="dr_grpo"), "max_completion_length"),
        (lambda: gl.Objective(importance_sampling_level="row"), "'token', 'sequence'"),
        (lambda: gl.Objective(beta=-1), "beta=-1"),
        (lambda: gl.Objective(beta="1e-3"), "beta='1e-3' is not a number"),
        (lambda: gl.Objective(epsilon_high=float("nan")), "epsilon_high=nan"),
        (lambda: gl.Objective(delta=0), "delta=0"),
        (lambda: gl.row_weights([-1], gl.Objective()), "token_counts holds -1"),
        (lambda: gl.group_advantages(torch.ones(5), 2), "5 rewards.*group_size=2"),
        (lambda: gl.group_advantages(torch.ones(4), 0), "group_size=0"),
        (lambda: gl.group_advantages(torch.ones(4, 2), 2, weights=[1]), r"weights has shape \[1\]"),
        (lambda: gl.group_advantages(torch.ones(4), 2, scale=True), "scale=True"),
        (lambda: gl.LossBatch(IDS, (2,), ONE, ONE), r"token_ids has shape \[3\]"),
        (lambda: gl.LossBatch(IDS, (2, 1), ONE, ONE), r"advantages has shape \[1\]"),
        (lambda: gl.LossBatch(IDS.float(), (3,), ONE, ONE), "Pass integers"),
        (lambda: gl.Head(torch.ones(5, 4), torch.ones(4)), r"bias has shape \[4\]"),
        (lambda: gl.grpo_loss(HIDDEN, HEAD, BATCH, gl.Objective(beta=0.1)), "ref_logprobs"),
        (lambda: gl.grpo_loss(HIDDEN[:2], HEAD, BATCH, gl.Objective()), "each row of hidden"),
        (lambda: gl.grpo_loss(HIDDEN[None], HEAD, BATCH, gl.Objective()), r"needs \[tokens, 4\]"),
        (lambda: gl.loss_from_logits(HIDDEN[None], BATCH, gl.Objective()), "logits has shape"),
        (lambda: gl.token_logprobs(HIDDEN, HEAD, IDS, temperature=0), "temperature=0"),
        (lambda: gl.token_logprobs(HIDDEN, HEAD, IDS, backend="cuda"), "backend='cuda'"),
        (lambda: gl.token_logprobs(HIDDEN, HEAD, IDS, chunk_size=0), "chunk_size=0"),
        (lambda: gl.token_logprobs(HIDDEN.bfloat16(), HEAD, IDS, backend="triton"), "Use backend='torch'"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
def test_the_torch_path_needs_nothing_but_torch():
    script = """
import sys, torch
sys.modules.update(triton=None, liger_kernel=None, transformers=None)
import grpokit_loss as gl
batch = gl.LossBatch(torch.tensor([1]), (1,), torch.ones(1), torch.ones(1))
gl.grpo_loss(torch.ones(1, 2, requires_grad=True), gl.Head(torch.ones(3, 2)), batch, gl.Objective()).loss.backward()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
