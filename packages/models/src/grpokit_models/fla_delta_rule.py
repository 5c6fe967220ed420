"""The gated delta rule on fla-core's kernels. Importing this imports fla and Triton."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
from fla.modules.norm import l2norm
from fla.ops.common import chunk_delta_h, chunk_o
from fla.ops.gated_delta_rule import chunk_fwd, wy_fast
from fla.ops.gated_delta_rule.chunk import ChunkGatedDeltaRuleFunction
from fla.ops.utils import cumsum
from torch import Tensor

from grpokit_models.patching import Namespace, Patches
from grpokit_models.torch_delta_rule import DELTA_CHUNK

# Autotuning would compile over a hundred kernels, and could round differently on each rank and after a resume.
_SETTINGS = (
    (l2norm.l2norm_fwd_kernel, {"BT": 32, "num_warps": 4}),
    (l2norm.l2norm_bwd_kernel, {"BT": 32, "num_warps": 4}),
    (cumsum.chunk_local_cumsum_scalar_kernel, {"num_warps": 2}),
    (chunk_fwd.chunk_gated_delta_rule_fwd_kkt_solve_kernel, {"BK": 64, "num_warps": 2}),
    (wy_fast.recompute_w_u_fwd_kernel, {"num_warps": 4, "num_stages": 3}),
    # With four warps, Triton is known to miscompile this kernel's ungated sibling for Hopper.
    (wy_fast.prepare_wy_repr_bwd_kernel, {"num_warps": 2, "num_stages": 2}),
    (chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64, {"BV": 32, "num_warps": 4, "num_stages": 2}),
    (chunk_delta_h.chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64, {"BV": 32, "num_warps": 4, "num_stages": 2}),
    (chunk_o.chunk_fwd_kernel_o, {"BK": 64, "BV": 64}),
    (chunk_o.chunk_bwd_kernel_dv_local, {"num_warps": 4, "num_stages": 2}),
    (chunk_o.chunk_bwd_kernel_dqkwg, {"num_warps": 4, "num_stages": 2}),
)
# fla refuses its backward pass on Hopper with Triton 3.4 to 3.7.0, which miscompile it for tiles 64 wide. Heads of
# this width get tiles of this width there, and must still pass the trial against plain torch.
_SOUND_WIDTH = 128


def fla_delta_rule(inputs: Sequence[Tensor], lengths: Sequence[int], states: Tensor) -> tuple[Tensor, Tensor]:
    """Arguments and shapes are those of `gated_delta_rule`. No sequence may be empty."""
    query, key, value, log_decay, beta = (one[None] for one in inputs)
    offsets, chunks = _tables(tuple(lengths), states.device)
    rounded = query.to(value.dtype), key.to(value.dtype), value, log_decay.float(), beta.to(value.dtype)
    with torch.autocast(states.device.type, enabled=False):
        output, states = _Kernels.apply(*rounded, states, offsets, chunks)
    return output.squeeze(0), states


class _Kernels(torch.autograd.Function):
    """fla's own function, with `fixed_settings` in force in both directions and nowhere else."""

    @staticmethod
    def forward(ctx: Any, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        *inputs, states, offsets, chunks = arguments
        key_dim, value_dim = states.shape[2:]
        ctx.patches = fixed_settings(key_dim == value_dim == _SOUND_WIDTH)
        with ctx.patches.active():
            return ChunkGatedDeltaRuleFunction.forward(
                ctx,
                *inputs,
                scale=key_dim**-0.5,
                initial_state=states,
                output_final_state=True,
                cu_seqlens=offsets,
                chunk_indices=chunks,
                use_qk_l2norm_in_kernel=True,
                chunk_size=DELTA_CHUNK,
            )

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, states_grad: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.patches.active():
            grads = ChunkGatedDeltaRuleFunction.backward(ctx, output_grad, states_grad)
        return *grads[:5], grads[6], None, None


@cache
def fixed_settings(sound_width: bool) -> Patches:
    entries: list[tuple[Namespace, str, object]] = []
    for kernel, wanted in _SETTINGS:
        tuner = kernel if hasattr(kernel, "configs") else kernel.fn
        # fla lists only what suits this GPU, so take the nearest of those.
        nearest = max(tuner.configs, key=lambda config: len(config.all_kwargs().items() & wanted.items()))
        entries.append((vars(tuner), "configs", [nearest]))
    if sound_width:
        entries.append((vars(chunk_o), "TRITON_ABOVE_3_7_1", True))
    return Patches(tuple(entries))


@lru_cache(maxsize=4)  # Every layer asks for the same.
def _tables(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    """The sequences' offsets, and each chunk's sequence and number. fla would wait for the GPU to make the second."""
    offsets = list(accumulate(lengths, initial=0))
    chunks = [(sequence, n) for sequence, length in enumerate(lengths) for n in range(-(-length // DELTA_CHUNK))]
    with torch.inference_mode(False):  # A later pass may save them.
        tables = (torch.tensor(table, device="cpu", pin_memory=device.type == "cuda") for table in (offsets, chunks))
        return tuple(table.to(device, non_blocking=True) for table in tables)
