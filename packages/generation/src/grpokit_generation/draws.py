"""From logits to tokens in plain torch. `kernels.sampling` draws the same tokens in Triton.

A draw is Gumbel-max twice: among chunks of the vocabulary by their total mass, then inside the winning chunk. That is
an exact sample which needs noise for one chunk instead of the whole vocabulary. The noise is SplitMix64 of the row's
key, the token's index in the completion and the candidate, so it depends on nothing else in the batch.
"""

import hashlib
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from grpokit_generation.config import SamplingConfig

CHUNK = 2048
# SplitMix64's constants, as signed integers because torch has no arithmetic on uint64.
GAMMA = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64


def row_key(seed: int, member: int) -> int:
    """The 64 bits from which one completion's randomness comes."""
    digest = hashlib.blake2b(f"{seed} {member}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _shift(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)


def _split_mix(state: Tensor, index: Tensor) -> Tensor:
    bits = state + (index + 1) * GAMMA
    bits = (bits ^ _shift(bits, 30)) * MIX_1
    bits = (bits ^ _shift(bits, 27)) * MIX_2
    return bits ^ _shift(bits, 31)


def gumbel_from_bits(bits: Tensor) -> Tensor:
    """52 bits and half a step keep the uniform off 0 and 1, and let a token win from 40 nats behind."""
    uniform = (_shift(bits, 12).double() + 0.5) * 2.0**-52
    return -(-uniform.log()).log().float()


def draw(scores: Tensor, keys: Tensor, counts: Tensor) -> Tensor:
    """One token a row from softmax(scores). `counts` says how many tokens each row has drawn before."""
    rows, vocab = scores.shape
    width = min(CHUNK, vocab)
    chunks = pad(scores, (0, -vocab % width), value=-math.inf).view(rows, -1, width)
    device = torch.device("cpu") if scores.is_mps else scores.device  # Apple's GPUs have no float64.
    candidates = torch.cat([torch.arange(width, device=device), CHUNK + torch.arange(chunks.shape[1], device=device)])
    state = _split_mix(keys.to(device), counts.to(device))
    noise = gumbel_from_bits(_split_mix(state[:, None], candidates)).to(scores.device)
    chunk = (chunks.logsumexp(-1) + noise[:, width:]).argmax(-1)
    inside = (chunks[torch.arange(rows, device=scores.device), chunk] + noise[:, :width]).argmax(-1)
    return (chunk * width + inside).clamp(max=vocab - 1)


def filtered_scores(logits: Tensor, seen: Tensor | None, config: SamplingConfig) -> Tensor:
    """Penalty, temperature, top-k, top-p and min-p. Tokens tied with the last one kept are kept too."""
    if seen is not None:
        penalty = config.repetition_penalty
        logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    scores = logits / config.temperature
    if config.top_k or config.top_p < 1:
        best = scores.topk(min(config.top_k or scores.shape[1], scores.shape[1])).values
        scores = scores.masked_fill(scores < best[:, -1:], -math.inf)
        if config.top_p < 1:
            mass = (best - scores.logsumexp(-1, keepdim=True)).exp().cumsum(-1)
            last = (mass < config.top_p).sum(-1, keepdim=True).clamp(max=best.shape[1] - 1)
            scores = scores.masked_fill(scores < best.gather(1, last), -math.inf)
    if config.min_p:
        scores = scores.masked_fill(scores < scores.amax(-1, keepdim=True) + math.log(config.min_p), -math.inf)
    return scores


def logprobs_of(tokens: Tensor, logits: Tensor, temperature: float) -> Tensor:
    scaled = logits if temperature == 1 else logits / temperature
    return scaled.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
