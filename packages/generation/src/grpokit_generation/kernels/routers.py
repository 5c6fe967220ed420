"""A router's top-k, softmax and the record of its choice, in one Triton kernel."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.routers import RoutePlaces
from grpokit_models import Gating

_LOWEST = tl.constexpr(-3e38)


@triton.jit(do_not_specialize=["router", "routers"])
def _gate_token(
    logits_ptr, weights_ptr, indices_ptr, table_ptr, places_ptr, known_ptr, leaders_ptr, router, routers,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, EXPERT_BLOCK: tl.constexpr, RANK_BLOCK: tl.constexpr,
    RENORMALISED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    experts, ranks = tl.arange(0, EXPERT_BLOCK), tl.arange(0, RANK_BLOCK)
    is_expert, is_rank = experts < EXPERTS, ranks < TOP_K
    wait_for_inputs(PDL)
    leader = token
    if table_ptr is not None:
        leader = tl.load(leaders_ptr + token).to(tl.int32)
    scores = tl.load(logits_ptr + leader * EXPERTS + experts, is_expert, 0.0).to(tl.float32)

    # Even NaN logits must give distinct experts that exist, as the experts' kernels read memory by them.
    scores = tl.where(is_expert, tl.where(scores > _LOWEST, scores, _LOWEST), float("-inf"))
    chosen = tl.zeros([RANK_BLOCK], tl.int32)
    for rank in tl.static_range(TOP_K):
        best = tl.argmax(scores, 0)
        chosen = tl.where(ranks == rank, best, chosen)
        scores = tl.where(experts == best, float("-inf"), scores)

    if table_ptr is not None:
        route_ptrs = table_ptr + (tl.load(places_ptr + token) * routers + router) * TOP_K + ranks
        known = tl.load(known_ptr + token + 0 * ranks) != 0
        chosen = tl.where(known, tl.load(route_ptrs, is_rank & known, 0).to(tl.int32), chosen)
        tl.store(route_ptrs, chosen.to(table_ptr.dtype.element_ty), is_rank & ~known)

    picked = tl.load(logits_ptr + token * EXPERTS + chosen, is_rank, float("-inf")).to(tl.float32)
    if RENORMALISED:
        highest = tl.max(picked, 0)
        total = tl.sum(tl.exp(picked - highest), 0)
    else:
        logits = tl.load(logits_ptr + token * EXPERTS + experts, is_expert, float("-inf")).to(tl.float32)
        highest = tl.max(logits, 0)
        total = tl.sum(tl.exp(logits - highest), 0)
    tl.store(weights_ptr + token * TOP_K + ranks, tl.exp(picked - highest) / total, is_rank)
    tl.store(indices_ptr + token * TOP_K + ranks, chosen.to(tl.int64), is_rank)


def gate(gating: Gating, logits: Tensor, routes: RoutePlaces | None, router: int) -> tuple[Tensor, Tensor]:
    """[T, E] -> weights and indices, [T, K]"""
    weights = logits.new_empty((len(logits), gating.top_k), dtype=gating.weights_dtype(logits))
    indices = torch.empty_like(weights, dtype=torch.int64)
    record = (routes.table, routes.places, routes.known.view(torch.uint8), routes.leaders) if routes else (None,) * 4
    _gate_token[(len(logits),)](
        logits.contiguous(), weights, indices, *record, router, routes.table.shape[1] if routes else 0,
        EXPERTS=gating.experts, TOP_K=gating.top_k, EXPERT_BLOCK=triton.next_power_of_2(gating.experts),
        RANK_BLOCK=triton.next_power_of_2(gating.top_k), RENORMALISED=gating.renormalised,
        num_warps=1, **pdl_options(logits.device), enable_fp_fusion=True,
    )  # fmt: skip
    return weights, indices
