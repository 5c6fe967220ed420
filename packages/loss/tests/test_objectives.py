"""The objectives beyond the clipped ones, the multipliers of the policy term, and terms of a user's own."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from loss_cases import assert_all_close, assert_matches_reference, compute, make_case, reference, run

import grpokit_loss as gl

EXACT_PATHS = [("torch", 20), ("torch", 6), ("logits-torch", None)]  # With 6, the rows do not fit in a chunk.
BOUNDS = {"sampler": True, "sampler_clip_min": 0.6, "sampler_clip_max": 1.5}
MODES = ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
EXTRAS = [
    {"policy_mask": True},
    {"entropy_bonus": 0.01},
    {"off_policy_mask_threshold": 0.02},
    {"off_policy_mask_threshold": 0.02, "sampler": True},
    *({"sampler_correction": mode, **BOUNDS} for mode in MODES),
]
EVERYTHING = {"beta": 0.3, "mask": True, **EXTRAS[0], **EXTRAS[3], **EXTRAS[5]}
TUNED = {"epsilon_high": 1.1, "sapo_temperature_pos": 2.0, "vespo_k_neg": 0.5, "vespo_lambda_pos": 0.3}


@pytest.mark.parametrize("loss_type", ["dapo", "cispo", "sapo", "luspo", "vespo"])
def test_every_combination_is_exact_in_fp64(loss_type):
    extras = [{}, TUNED, *EXTRAS, EVERYTHING, EVERYTHING | {"entropy_bonus": 0.01}]
    for extra, level, off_policy in product(extras, ["token", "sequence"], [False, True]):
        if loss_type == "vespo" and "sequence" in extra.get("sampler_correction", ""):
            continue
        options = {"loss_type": loss_type, "importance_sampling_level": level, "off_policy": off_policy, **extra}
        for path, chunk_size in EXACT_PATHS:
            assert_matches_reference(make_case(dtype=torch.float64, **options), path, chunk_size, tolerance=1e-11)


@pytest.mark.parametrize("extra", EXTRAS, ids=str)
def test_each_option_changes_the_gradient_of_these_cases(extra):
    plain, changed = (reference(make_case((3,) * 12, **options))[1][0] for options in ({}, extra))
    assert (changed - plain).norm() > 0.01 * plain.norm()
    assert_matches_reference(make_case((3,) * 12, **extra), "torch", chunk_size=7)


@pytest.mark.parametrize("path", ["triton", "logits-triton"])
@pytest.mark.parametrize(("loss_type", "bonus"), [("cispo", 0), ("sapo", 0.01), ("luspo", 0), ("vespo", 0)])
def test_kernels_match_the_reference(path, loss_type, bonus):
    case = make_case((5, 1, 0, 7), loss_type=loss_type, entropy_bonus=bonus, **EVERYTHING)
    assert_matches_reference(case, path, chunk_size=8)


def test_liger_computes_luspo():
    assert_matches_reference(make_case(loss_type="luspo", importance_sampling_level="sequence"), "liger")


@pytest.mark.parametrize(
    "lacking", [*EXTRAS[:5], *({"loss_type": name} for name in ("cispo", "sapo", "vespo"))], ids=str
)
def test_liger_refuses_what_it_lacks(lacking):
    with pytest.raises(gl.UnsupportedError, match="default loss backend"):
        compute(make_case(**lacking), "liger")


@pytest.mark.parametrize("loss_type", ["dapo", "cispo", "sapo", "vespo"])
@pytest.mark.parametrize("distance", [100, -100, torch.inf])
def test_far_sampler_and_old_logprobs_stay_finite(loss_type, distance):
    case = make_case(loss_type=loss_type, sampler=True, sampler_correction="token_mask", sampler_clip_max=None)
    batch = case.batch
    for far in ({"sampler_logprobs": batch.sampler_logprobs - distance}, {"old_logprobs": batch.old_logprobs - 100}):
        output, grads = run(case.with_batch(**far), "torch")
        assert output.loss.isfinite()
        assert all(grad.isfinite().all() for grad in grads)


def with_term(case, func):
    return replace(case, objective=replace(case.objective, policy_loss_func=func))


@pytest.mark.parametrize(("path", "chunk_size"), [*EXACT_PATHS, ("triton", 20)])
@pytest.mark.parametrize("off_policy", [False, True])
def test_a_term_of_ones_own_can_restate_sequence_clipping(path, chunk_size, off_policy):
    def gspo(tokens):
        ratio = tokens.row_mean(tokens.policy_logprobs - tokens.old_logprobs).exp()
        loss = -torch.minimum(ratio * tokens.advantages, ratio.clamp(0.8, 1.2) * tokens.advantages)
        return loss * tokens.advantages / tokens.advantages  # NaN in masked slots

    options = {"loss_type": "grpo", "off_policy": off_policy, **EVERYTHING}
    expected, expected_grads = reference(make_case(importance_sampling_level="sequence", **options))
    output, grads = run(with_term(make_case(**options), gspo), path, chunk_size)
    assert_all_close([output.loss, *grads], [expected.loss, *expected_grads])


def test_a_term_of_ones_own_is_computed_in_the_one_sweep(monkeypatch):
    monkeypatch.setattr("grpokit_loss._loss.token_logprobs", None)
    case = make_case(off_policy=False)
    _, grads = run(with_term(case, lambda tokens: -tokens.advantages * tokens.policy_logprobs), "torch", 20)
    assert_all_close(grads, reference(case)[1])


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (lambda t: t.ratio.mean(), r"shape \[\] for 32 tokens"),
        (lambda t: 1.0, "a float"),
        (lambda t: t.entropy, "no gradient"),
    ],
)
@pytest.mark.parametrize("path", ["torch", "logits-torch"])
def test_a_wrong_term_is_named(func, message, path):
    with pytest.raises(ValueError, match=message):
        compute(with_term(make_case(), func), path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler_correction": "token"}, "token_truncate"),
        ({"sampler_correction": "token_mask", "sampler_clip_min": 3}, "not below"),
        ({"sampler_correction": "token_truncate", "sampler_clip_max": None}, "no bound"),
        ({"sampler_correction": "sequence_mask", "loss_type": "vespo"}, "token mode"),
        ({"sampler_correction": "token_mask"}, "needs the batch's sampler_logprobs"),
        ({"sapo_temperature_neg": 0}, "sapo_temperature_neg=0"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        compute(make_case(**options), "torch")
