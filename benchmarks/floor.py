"""The floor: the least time that a card allows for a rollout and for its update, in bf16.

Rollout: for each decoded position, the larger of bytes / bandwidth and matmul FLOPs / peak, plus the prefill's FLOPs /
peak. The bytes are the weights once (of the experts, the share 1 - (1 - k/E)^rows), each live row's own keys and values
and each live group's prompt once, within the layer's window, and each live row's recurrent state, read and written, in
fp32. A row's first token comes from the prefill, and a tool's result is prefill too. No row waits for a tool.

Update: 6 FLOPs (LoRA: 4) for each active weight and token, with each prompt counted once and the head on sampled tokens
only, plus 12 for each attended pair and attention channel. Nothing is recomputed.

The benchmarks compute it from the completions that they sampled. This command draws their lengths instead.
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.model_sizes import ModelSizes, sizes_of
from benchmarks.workloads import STEPS, StepWorkload, add_shape_arguments, positive, reshaped

BF16_BYTES, FP32_BYTES = 2, 4

# A completion's runs of tokens, sampled and appended in turn: [60] is one turn, and [60, 64, 30] two around a result.
Runs = Sequence[int]
Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Card:
    name: str
    flops: float  # a second, in bf16 matmuls
    bandwidth: float  # bytes a second
    present: bool = False  # whether times are measured on it, so that a ratio means something


# Measured on the SXM cards, by a large matmul and a device-to-device copy.
CARDS = {"H100": Card("H100", 798e12, 3.0e12), "H200": Card("H200", 798e12, 4.3e12)}


@dataclass(frozen=True)
class Batch:
    """What one rollout sampled."""

    prompt_tokens: int  # of text
    groups: Sequence[Sequence[Runs]]
    image_pixels: tuple[int, int] | None = None

    @property
    def rows(self) -> list[Runs]:
        return [runs for group in self.groups for runs in group]


def rollout_floor(sizes: ModelSizes, batch: Batch, card: Card) -> float:
    prompt = _prompt_tokens(sizes, batch)
    positions = max(sum(runs[::2]) for runs in batch.rows) - 1
    rows, cached, attended = np.zeros((3, positions))
    for group in batch.groups:
        shared = np.zeros(positions)
        for runs in group:
            own = np.flatnonzero(_is_sampled(runs))[1:]  # the row's own keys, when each token is decoded
            live = slice(len(own))
            own_cache = _cached(sizes, own)
            rows[live] += 1
            cached[live] += own_cache
            shared[live] = np.maximum(shared[live], _cached(sizes, prompt + own) - own_cache)
            attended[live] += _attended(sizes, prompt + own)
        cached += shared
    weights = sizes.dense + sizes.head + sizes.experts * (1 - (1 - sizes.routed_share) ** rows)
    moved = BF16_BYTES * (weights + cached) + 2 * FP32_BYTES * sizes.recurrent_state * rows
    flops = 2 * (sizes.active + sizes.head) * rows + 4 * attended
    decoding = np.maximum(moved / card.bandwidth, flops / card.flops).sum()

    appended = [np.flatnonzero(~_is_sampled(runs)) for runs in batch.rows]
    products, pairs = _forward(sizes, batch, appended)
    prefill = 2 * (products + sizes.head * len(batch.groups)) + 4 * pairs
    return float(decoding + prefill / card.flops)


def update_floor(sizes: ModelSizes, batch: Batch, card: Card, lora: bool = False) -> float:
    products, pairs = _forward(sizes, batch, [np.arange(sum(runs)) for runs in batch.rows])
    products += sizes.head * sum(sum(runs[::2]) for runs in batch.rows)
    return ((4 if lora else 6) * products + 12 * pairs) / card.flops


def _forward(sizes: ModelSizes, batch: Batch, places: Sequence[Counts]) -> tuple[float, float]:
    """Weights times tokens, and attended pairs times channels, of each prompt and these places in the completions."""
    prompt, prompts = _prompt_tokens(sizes, batch), len(batch.groups)
    later = np.concatenate(places)
    products = sizes.active * (prompts * prompt + len(later))
    pairs = prompts * _attended(sizes, np.arange(prompt) + 1).sum() + _attended(sizes, prompt + later + 1).sum()
    if batch.image_pixels and (tower := sizes.tower):
        patches, tokens = tower.patches(batch.image_pixels), tower.tokens(batch.image_pixels)
        products += prompts * (tower.patch_weights * patches + tower.token_weights * tokens)
        pairs += prompts * patches**2 * tower.channels
    return products, float(pairs)


def _prompt_tokens(sizes: ModelSizes, batch: Batch) -> int:
    if batch.image_pixels is None:
        return batch.prompt_tokens
    if sizes.tower is None:
        raise SystemExit("The workload has images, but the model has no vision tower. Choose another --model.")
    return batch.prompt_tokens + sizes.tower.tokens(batch.image_pixels)


def _is_sampled(runs: Runs) -> NDArray[np.bool_]:
    return np.repeat(np.arange(len(runs)) % 2 == 0, runs)


def _cached(sizes: ModelSizes, context: Counts) -> NDArray[np.float64]:
    parts = (layers.cached * context.clip(0, layers.window) for layers in sizes.attention)
    return sum(parts, np.zeros(len(context)))


def _attended(sizes: ModelSizes, context: Counts) -> NDArray[np.float64]:
    parts = (layers.channels * context.clip(0, layers.window) for layers in sizes.attention)
    return sum(parts, np.zeros(len(context)))


def add_card_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the floor's card")
    group.add_argument("--card", choices=CARDS, default="H100", help="if the device is a CPU or an unknown card")
    group.add_argument("--peak-tflops", type=float, help="of this card's bf16 matmuls")
    group.add_argument("--peak-tbs", type=float, help="this card's memory bandwidth, in TB/s")


def device_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"CPU, {torch.get_num_threads()} threads"


def card_for(device: str, options: argparse.Namespace) -> Card:
    peaks = options.peak_tflops, options.peak_tbs
    if peaks != (None, None):
        if None in peaks or min(peaks) <= 0:
            raise SystemExit(f"--peak-tflops and --peak-tbs are {peaks}. Give both, above 0, or neither.")
        name = f"{peaks[0]:g} TFLOP/s, {peaks[1]:g} TB/s card"
        return Card(name, peaks[0] * 1e12, peaks[1] * 1e12, present=not device.startswith("CPU"))
    words = set(device.split())
    for card in CARDS.values():
        if card.name in words and not words & {"PCIe", "NVL", "MIG"}:  # Those have other peaks.
            return Card(card.name, card.flops, card.bandwidth, present=True)
    return CARDS[options.card]


def against_floor(seconds: float, floor: float, card: Card) -> str:
    if card.present:
        return f"{seconds:.3f} s, {seconds / floor:.2f}x the {card.name}'s floor of {floor:.3g} s"
    return f"{seconds:.3f} s (the {card.name}'s floor is {floor:.3g} s)"


def simulated_batch(workload: StepWorkload, seed: int) -> Batch:
    """Turns of geometric lengths, which is what uniform tokens give."""
    generator, tools = np.random.default_rng(seed), workload.tools

    def turn(room: int) -> int:
        return min(room, int(generator.geometric(1 / workload.mean_completion)))

    def row() -> Runs:
        runs = [turn(workload.max_completion)]
        while tools and len(runs[::2]) < tools.turns:
            room = workload.max_completion - sum(runs) - tools.result_tokens
            if room <= 0:
                break
            runs += [tools.result_tokens, turn(room)]
        return runs

    groups = [[row() for _ in range(workload.generations)] for _ in range(workload.prompts)]
    return Batch(workload.prompt_tokens, groups, workload.image_pixels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=STEPS)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--draws", type=positive, default=20, help="simulated steps to average")
    add_shape_arguments(parser)
    add_card_arguments(parser)
    options = parser.parse_args()
    card = card_for("", options)
    for name in options.workloads:
        workload = reshaped(STEPS[name], options)
        sizes = sizes_of(workload.model, workload.layers)
        batches = [simulated_batch(workload, seed) for seed in range(options.draws)]
        rollout = statistics.mean(rollout_floor(sizes, batch, card) for batch in batches)
        update = statistics.mean(update_floor(sizes, batch, card, options.lora) for batch in batches)
        print(f"{name} ({workload}) on the {card.name}: rollout {rollout:.3g} s + update {update:.3g} s")


if __name__ == "__main__":
    main()
