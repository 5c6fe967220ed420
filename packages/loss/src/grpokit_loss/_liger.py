"""An adapter over Liger's `triton_grpo_loss`.

Liger wants logits of shape [B, L + 1, V] with one advantage for each of the B rows. It ignores the last position of
each, and compiles again for every L. Padding to the longest row would multiply the memory, so the logits are instead
viewed as blocks of a fixed size. The few tokens that a block cannot serve (its last, and those of another row than its
first) are copied out, each to a padded block of its own.
"""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_loss._batch import LossBatch, LossOutput, Tokens, masked, send
from grpokit_loss._logprobs import check_logits, logprobs_from_logits
from grpokit_loss._loss import loss_from_scores
from grpokit_loss._objective import Objective, clip_range, term_name
from grpokit_loss._softmax import triton_obstacle
from grpokit_loss._terms import MAX_LOG_RATIO, log_ratio
from grpokit_models import UnsupportedError

BLOCK = 16


def check_liger(
    objective: Objective, device: torch.device | str = "cuda", *, dtype: torch.dtype = torch.float32
) -> None:
    """Raise `UnsupportedError` unless `liger_grpo_loss` can compute `objective` on logits of this device and dtype."""
    device = torch.device(device)
    _refuse(
        {
            "policy_loss_func": objective.policy_loss_func is not None,
            f"loss_type={objective.loss_type!r}": term_name(objective) != "clipped",
            "the sampler correction": objective.sampler_correction is not None,
            "off_policy_mask_threshold": objective.off_policy_mask_threshold is not None,
        }
    )
    if objective.importance_sampling_level == "sequence" and objective.beta and objective.use_bias_correction_kl:
        raise UnsupportedError(
            "Liger's loss cannot correct the KL term by token ratios when importance_sampling_level='sequence'. "
            "Set use_bias_correction_kl=False, or use the default loss backend."
        )
    if find_spec("liger_kernel") is None:
        raise UnsupportedError("Liger is not installed. Install liger-kernel, or use the default loss backend.")
    missing = device.type == "cuda" and not torch.cuda.is_available()
    if obstacle := "it needs a CUDA GPU, and none was found" if missing else triton_obstacle(device, dtype):
        raise UnsupportedError(f"Liger's loss cannot run: {obstacle}. Use the default loss backend.")


def liger_grpo_loss(
    logits: Tensor, batch: LossBatch, objective: Objective, *, temperature: float = 1.0, overwrite_logits: bool = False
) -> LossOutput:
    """The loss and its gradient by Liger's kernels, where `logits[n]` predicts `batch.token_ids[n]`.

    With `overwrite_logits` the backward pass writes the gradient over `logits`, which saves a copy of them.
    """
    check_logits(logits)
    check_liger(objective, logits.device, dtype=logits.dtype)
    _refuse({"policy_mask": batch.policy_mask is not None, "entropy_bonus": bool(batch.entropy_bonus)})
    tokens = Tokens.of(batch, logits.device, torch.float32)
    # Liger returns neither log-probs nor entropy, and does not tell the two kinds of clipping apart.
    scores = logprobs_from_logits(logits.detach(), tokens.ids, temperature=temperature)
    output = loss_from_scores(scores, tokens, objective)
    tokens = _as_token_level(tokens, output.policy_logprobs, objective)

    if logits.requires_grad and torch.is_grad_enabled() and not overwrite_logits:
        logits = logits.clone(memory_format=torch.contiguous_format)
    positions, served, spilled = (send(part, logits.device) for part in _layout(batch.lengths))
    blocks, spill = _Split.apply(logits.contiguous(), spilled)
    loss = _liger_sum(blocks, positions, served, tokens, objective, temperature)
    alone = spilled[:, None]
    loss = loss + _liger_sum(spill, alone, torch.ones_like(alone, dtype=torch.bool), tokens, objective, temperature)
    return replace(output, loss=loss)


def _refuse(asked: dict[str, bool]) -> None:
    for name, present in asked.items():
        if present:
            raise UnsupportedError(f"The Liger backend does not compute {name}. Use the default loss backend.")


def _as_token_level(tokens: Tokens, policy_logprobs: Tensor, objective: Objective) -> Tokens:
    """Restate the old and reference log-probs so that Liger's unbounded token ratios equal the objective's.

    A row's tokens share a weight and an advantage, so giving each the row's ratio also gives each the row's gradient.
    """
    old, ref = tokens.old_logprobs, tokens.ref_logprobs
    return replace(
        tokens,
        old_logprobs=None if old is None else policy_logprobs - log_ratio(policy_logprobs, tokens, objective),
        ref_logprobs=None if ref is None else torch.minimum(ref, policy_logprobs + MAX_LOG_RATIO),
    )


def _layout(lengths: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The token at each place of each block, whether the block serves it, and the tokens that no block serves."""
    rows = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int64))
    positions = torch.arange(len(rows) // BLOCK * BLOCK).view(-1, BLOCK)[:, :-1].contiguous()
    served = rows[positions] == rows[positions[:, :1]]
    left = torch.ones(len(rows), dtype=torch.bool)
    left[positions[served]] = False
    return positions, served, left.nonzero()[:, 0]


def _liger_sum(
    logits: Tensor, positions: Tensor, served: Tensor, tokens: Tokens, objective: Objective, temperature: float
) -> Tensor:
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    if not len(positions):
        return logits.sum(dtype=torch.float32)
    low, high = clip_range(objective)
    with torch.cuda.device_of(logits):
        losses, _, _ = triton_grpo_loss(
            logits,
            old_logp=None if tokens.old_logprobs is None else tokens.old_logprobs[positions],
            ref_logp=None if tokens.ref_logprobs is None else tokens.ref_logprobs[positions],
            completion_ids=tokens.ids[positions],
            advantages=_block_advantages(tokens, positions, served),
            completion_mask=(served if tokens.mask is None else served & tokens.mask[positions]).int(),
            temperature=float(temperature),
            beta=float(objective.beta),
            eps_low=1.0 - low,
            eps_high=high - 1.0,
            delta=objective.delta,
            use_bias_correction_kl=objective.use_bias_correction_kl,
            inplace=True,
            reduce=False,
        )
    return (losses * tokens.weights[positions]).sum()


def _block_advantages(tokens: Tokens, positions: Tensor, served: Tensor) -> Tensor:
    """The advantage that a block's served tokens share. Masked ones hold 0 instead, so the first will not do."""
    advantages = masked(tokens.advantages[positions].flatten(), served.flatten()).view_as(positions)
    return advantages.gather(1, advantages.abs().argmax(1, keepdim=True))[:, 0]


class _Split(torch.autograd.Function):
    """[N, V] to a view as blocks and a padded copy of the spilled tokens. The gradient is put together in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, spilled: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, spilled)
        blocks = logits.detach()[: len(logits) // BLOCK * BLOCK].view(-1, BLOCK, logits.shape[1])
        return blocks, logits.index_select(0, spilled.repeat_interleave(2)).view(-1, 2, logits.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_blocks: Tensor, grad_spill: Tensor) -> tuple[Tensor, None]:
        logits, spilled = ctx.saved_tensors
        grad = logits.detach()
        if grad_blocks.data_ptr() != grad.data_ptr():
            grad[: len(grad_blocks) * BLOCK] = grad_blocks.flatten(0, 1)
        return grad.index_copy_(0, spilled, grad_spill[:, 0]), None
