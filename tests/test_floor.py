"""The benchmarks' floor, against sums worked by hand and the published table."""

import argparse
from dataclasses import replace

import pytest

from benchmarks.floor import CARDS, Batch, Card, against_floor, card_for, rollout_floor, simulated_batch, update_floor
from benchmarks.model_sizes import Attention, ModelSizes, Tower, sizes_of
from benchmarks.workloads import MODELS, STEPS

# On these cards a floor is a count of bytes, or of FLOPs.
BYTES = Card("bytes", flops=float("inf"), bandwidth=1.0)
FLOPS = Card("FLOPs", flops=1.0, bandwidth=float("inf"))

DENSE = ModelSizes(dense=1000, head=100, attention=(Attention(window=None, channels=10, cached=4),))
# One prompt of 3 tokens. After the prefill, both rows decode once, and then one row decodes twice more.
PAIR = Batch(prompt_tokens=3, groups=[[[4], [2]]])


def test_a_position_reads_the_weights_once_and_a_groups_prompt_once():
    cached_tokens = (3 + 1 + 1) + (3 + 2) + (3 + 3)
    assert rollout_floor(DENSE, PAIR, BYTES) == 2 * (3 * 1100 + 4 * cached_tokens)


def test_a_group_that_has_ended_reads_nothing():
    batch = Batch(3, [[[4]], [[2]]])
    assert rollout_floor(DENSE, batch, BYTES) - rollout_floor(DENSE, PAIR, BYTES) == 2 * 4 * 3


def test_the_flops_of_a_rollout():
    prefill = 2 * (3 * 1000 + 100) + 4 * 10 * (1 + 2 + 3)
    decoding = 2 * 4 * 1100 + 4 * 10 * (4 + 4 + 5 + 6)
    assert rollout_floor(DENSE, PAIR, FLOPS) == prefill + decoding


def test_each_position_takes_the_larger_of_its_two_times():
    sizes = ModelSizes(dense=1000, head=0, attention=())
    card = Card("both", flops=3000.0, bandwidth=2000.0)
    assert rollout_floor(sizes, PAIR, card) == pytest.approx(6000 / 3000 + 4000 / 3000 + 1 + 1)


@pytest.mark.parametrize(("lora", "per_weight"), [(False, 6), (True, 4)])
def test_an_update_counts_the_prompt_once_and_the_head_on_completions(lora, per_weight):
    pairs = (1 + 2 + 3) + (4 + 5 + 6 + 7) + (4 + 5)
    assert update_floor(DENSE, PAIR, FLOPS, lora) == per_weight * (9 * 1000 + 6 * 100) + 12 * 10 * pairs


def test_a_window_slides_off_the_prompt():
    sizes = replace(DENSE, attention=(Attention(window=2, channels=10, cached=4),))
    cached_tokens = (1 + 1 + 1) + 2 + 2
    assert rollout_floor(sizes, PAIR, BYTES) == 2 * (3 * 1100 + 4 * cached_tokens)
    assert update_floor(sizes, PAIR, FLOPS) == 6 * (9 * 1000 + 6 * 100) + 12 * 10 * (1 + 8 * 2)


def test_more_rows_read_more_of_the_experts():
    sizes = ModelSizes(dense=0, head=0, attention=(), experts=1600, routed_share=0.25)
    assert rollout_floor(sizes, PAIR, BYTES) == 2 * (700 + 400 + 400)
    assert update_floor(sizes, PAIR, FLOPS) == 6 * 9 * 400


def test_a_recurrent_state_is_read_and_written_in_fp32():
    sizes = ModelSizes(dense=0, head=0, attention=(), recurrent_state=50)
    assert rollout_floor(sizes, PAIR, BYTES) == 4 * 50 * 2 * 4


def test_a_tools_result_is_prefill_and_needs_no_head():
    batch = Batch(3, [[[2, 5, 1]]])
    assert rollout_floor(DENSE, batch, BYTES) == 2 * (2 * 1100 + 4 * (4 + 10))
    prefill = 2 * (8 * 1000 + 100) + 4 * 10 * (1 + 2 + 3 + 6 + 7 + 8 + 9 + 10)
    assert rollout_floor(DENSE, batch, FLOPS) == prefill + 2 * 2 * 1100 + 4 * 10 * (4 + 10)
    assert update_floor(DENSE, batch, FLOPS) == 6 * (11 * 1000 + 3 * 100) + 12 * 10 * sum(range(12))


def test_an_image_costs_its_tower_and_its_tokens():
    tower = Tower(patch_weights=30, token_weights=7, channels=5, patch_pixels=4, merge=2)
    sizes = replace(DENSE, tower=tower)
    with_image = Batch(1, PAIR.groups, image_pixels=(8, 16))  # 8 patches become 2 tokens.
    products, pairs = 8 * 30 + 2 * 7, 8 * 8 * 5
    assert rollout_floor(sizes, with_image, FLOPS) == rollout_floor(DENSE, PAIR, FLOPS) + 2 * products + 4 * pairs
    assert update_floor(sizes, with_image, FLOPS) == update_floor(DENSE, PAIR, FLOPS) + 6 * products + 12 * pairs
    with pytest.raises(SystemExit, match="no vision tower"):
        rollout_floor(DENSE, with_image, FLOPS)


def test_the_weights_of_a_dense_model():
    layer = 2 * 128 * 128 + 2 * 128 * 64 + (128 + 2 * 64) + 3 * 128 * 512 + 2 * 128
    assert sizes_of("tiny") == ModelSizes(2 * layer + 128, 4096 * 128, (Attention(None, 256, 256),))


def test_layers_that_borrow_keys_attend_but_store_nothing():
    assert sizes_of("gemma-4-e2b").attention == (
        Attention(512, channels=28 * 8 * 256, cached=12 * 2 * 256),
        Attention(None, channels=7 * 8 * 512, cached=3 * 2 * 512),
    )


def test_experts_recurrent_layers_and_towers_are_found():
    experts = sizes_of("olmoe-1b-7b", layers=2)
    assert (experts.experts, experts.routed_share) == (2 * 64 * 3 * 2048 * 1024, 8 / 64)
    hybrid = sizes_of("qwen3.5-2b", layers=4)
    assert (hybrid.recurrent_state, hybrid.attention) == (3 * 16 * 128 * 128, (Attention(None, 8 * 256, 2 * 2 * 256),))
    vision = sizes_of("qwen3-vl-2b", layers=1)
    assert vision.dense == sizes_of("qwen3-1.7b", layers=1).dense
    assert (vision.tower.patches((768, 768)), vision.tower.tokens((768, 768))) == (2304, 576)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_has_a_floor_that_shrinks_when_it_is_cut(model):
    whole, cut = (rollout_floor(sizes_of(model, layers), PAIR, CARDS["H100"]) for layers in (None, 1))
    assert 0 < cut < whole


@pytest.mark.parametrize(
    ("step", "model", "lora", "rollout", "update"),
    [
        ("reasoning", "qwen2.5-1.5b", False, 0.42, 0.38),
        ("reasoning", "qwen3-8b", True, 2.05, 1.2),
        ("long-reasoning", "qwen3-1.7b", False, 14.6, 2.1),
        ("reasoning", "gemma-3-1b", False, 0.28, 0.24),
    ],
)
def test_floors_of_real_runs_on_an_h200(step, model, lora, rollout, update):
    """Each came from the lengths of a step or a few, so some simulated step must be close to both figures."""
    sizes, card = sizes_of(model), CARDS["H200"]
    batches = [simulated_batch(STEPS[step], seed) for seed in range(40)]
    floors = [(rollout_floor(sizes, batch, card), update_floor(sizes, batch, card, lora)) for batch in batches]
    assert pytest.approx((rollout, update), rel=0.04) in floors


@pytest.mark.parametrize(
    ("device", "peaks", "shown"),
    [
        ("NVIDIA H200", (None, None), "3.000 s, 1.50x the H200's floor of 2 s"),
        ("NVIDIA H100 80GB HBM3", (None, None), "3.000 s, 1.50x the H100's floor of 2 s"),
        ("NVIDIA H100 PCIe", (None, None), "3.000 s (the H100's floor is 2 s)"),
        ("CPU, 2 threads", (None, None), "3.000 s (the H100's floor is 2 s)"),
        ("NVIDIA L4", (120.0, 0.3), "3.000 s, 1.50x the 120 TFLOP/s, 0.3 TB/s card's floor of 2 s"),
    ],
)
def test_a_ratio_is_shown_only_on_a_card_whose_peaks_are_known(device, peaks, shown):
    options = argparse.Namespace(card="H100", peak_tflops=peaks[0], peak_tbs=peaks[1])
    assert against_floor(3.0, 2.0, card_for(device, options)) == shown
