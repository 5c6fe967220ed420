"""GRPO advantages, objectives and a fused language-model head.

Shapes: R rows (completions), N completion tokens of all rows laid end to end, H hidden size, V vocabulary size,
C tokens of one chunk.
"""

from grpokit_loss._advantages import Advantages, group_advantages
from grpokit_loss._batch import LossBatch, LossOutput, PolicyTokens
from grpokit_loss._head import Head, head_of
from grpokit_loss._liger import check_liger, liger_grpo_loss
from grpokit_loss._logprobs import TokenLogprobs, logprobs_from_logits, token_logprobs
from grpokit_loss._loss import grpo_loss, loss_from_logits
from grpokit_loss._objective import Objective, row_weights
from grpokit_models import UnsupportedError

__all__ = [
    "Advantages",
    "Head",
    "LossBatch",
    "LossOutput",
    "Objective",
    "PolicyTokens",
    "TokenLogprobs",
    "UnsupportedError",
    "check_liger",
    "group_advantages",
    "grpo_loss",
    "head_of",
    "liger_grpo_loss",
    "logprobs_from_logits",
    "loss_from_logits",
    "row_weights",
    "token_logprobs",
]
