from dataclasses import replace
from itertools import product

import pytest
import torch
from loss_cases import DEVICE, PATHS, assert_all_close, assert_matches_reference, compute, make_case, reference, run
from torch.utils._python_dispatch import TorchDispatchMode

import grpokit_loss as gl

LOSS_TYPES = ["dapo", "grpo", "dr_grpo", "bnpo"]
KL = [{}, {"beta": 0.3}, {"beta": 0.3, "use_bias_correction_kl": False}]
LEVELS = ["token", "sequence"]


@pytest.mark.parametrize(
    "loss_type", [LOSS_TYPES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in LOSS_TYPES[1:])]
)
def test_every_combination_is_exact_in_fp64(loss_type):
    clips = [{}, {"epsilon_low": 0.1, "epsilon_high": 0.28, "delta": 1.4}]
    for kl, level, mask, off_policy, clip in product(KL, LEVELS, [False, True], [False, True], clips):
        options = {"loss_type": loss_type, "importance_sampling_level": level, **kl, **clip}
        case = make_case(dtype=torch.float64, mask=mask, off_policy=off_policy, **options)
        # With 20 the rows fit in a chunk, and with 6 they do not.
        for path, chunk_size in [("torch", 20), ("torch", 6), ("logits-torch", None)]:
            assert_matches_reference(case, path, chunk_size, tolerance=1e-12)


@pytest.mark.parametrize(
    "path",
    ["triton", pytest.param("logits-triton", marks=pytest.mark.slow), pytest.param("liger", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(("kl", "level"), list(product(KL, LEVELS)))
@pytest.mark.parametrize(
    ("loss_type", "mask"),
    [
        ("dapo", True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("grpo", True), ("dr_grpo", False), ("bnpo", False)]
        ),
    ],
)
def test_kernels_match_the_reference(path, kl, level, loss_type, mask):
    options = {"loss_type": loss_type, "importance_sampling_level": level, "epsilon_high": 0.28, "delta": 1.4, **kl}
    case = make_case((5, 1, 0, 11), mask=mask, off_policy=loss_type != "bnpo", temperature=0.7, **options)
    if path == "liger" and level == "sequence" and kl == {"beta": 0.3}:
        with pytest.raises(gl.UnsupportedError, match="use_bias_correction_kl=False"):
            compute(case, path)
    else:
        assert_matches_reference(case, path, chunk_size=12)


@pytest.mark.parametrize("level", LEVELS)
def test_the_cases_reach_both_clips(level):
    output, _ = reference(make_case((2,) * 30, importance_sampling_level=level))
    assert output.clipped_low.any()
    assert output.clipped_high.any()
    assert_matches_reference(make_case((2,) * 30, importance_sampling_level=level), "torch", chunk_size=7)


@pytest.mark.parametrize("path", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_the_split_does_not_change_the_gradient(path, loss_type):
    case = make_case((1, 24, 3, 9, 2, 5, 4, 1), loss_type=loss_type, beta=0.1)
    batch, expected = case.batch, reference(case)[1]
    for size in [1, 4] if path == "torch" else [4]:
        for first in range(0, 8, size):
            rows = slice(first, first + size)
            span = slice(sum(batch.lengths[:first]), sum(batch.lengths[: first + size]))
            per_row = (batch.lengths[rows], batch.advantages[rows], batch.weights[rows])
            part = gl.LossBatch(
                batch.token_ids[span], *per_row, None, batch.old_logprobs[span], batch.ref_logprobs[span]
            )
            gl.grpo_loss(case.hidden[span], case.head, part, case.objective, backend=path).loss.backward()
        assert_all_close([leaf.grad for leaf in case.leaves], expected)
        case.hidden.grad = case.head.weight.grad = None


@pytest.mark.parametrize("path", PATHS)
def test_upstream_gradient_is_honoured_and_inputs_are_unchanged(path):
    case = make_case(bias=True, mask=True)
    inputs = [*case.leaves, *(value for value in vars(case.batch).values() if isinstance(value, torch.Tensor))]
    before = [value.clone() for value in inputs]
    assert_all_close(run(case, path, 16, upstream=-1024.5)[1], reference(case)[1])
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("level", LEVELS)
def test_masked_slots_may_hold_anything(path, level):
    case = make_case(mask=True, beta=0.3, use_bias_correction_kl=False, importance_sampling_level=level)
    batch, dead = case.batch, ~case.batch.mask
    junk = torch.tensor([torch.nan, torch.inf, -torch.inf, -1e10], device=DEVICE).repeat(8)
    dirty = replace(
        batch,
        token_ids=batch.token_ids.masked_fill(dead, -100),
        old_logprobs=torch.where(dead, junk, batch.old_logprobs),
        ref_logprobs=torch.where(dead, junk.flip(0), batch.ref_logprobs),
    )
    if path in ("torch", "triton"):
        hidden = torch.where(dead[:, None], junk[:, None], case.hidden)
        output = gl.grpo_loss(hidden, case.head, dirty, case.objective, backend=path)
    else:
        logits = torch.where(dead[:, None], junk[:, None], case.hidden @ case.head.weight.T)
        options = {} if path == "liger" else {"backend": path.removeprefix("logits-")}
        output = (gl.liger_grpo_loss if path == "liger" else gl.loss_from_logits)(
            logits, dirty, case.objective, **options
        )
        hidden = logits
    at_input, *grads = torch.autograd.grad(output.loss, [hidden, *case.leaves])
    expected, expected_grads = reference(case)
    assert_all_close(
        [*grads, output.loss, output.entropy, output.kl],
        [*expected_grads, expected.loss, expected.entropy, expected.kl],
    )
    assert not at_input[dead].any()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("lengths", [(2, 3), (0, 0)])
def test_nothing_to_train_gives_zero_gradients(path, lengths):
    case = make_case(lengths, beta=0.1, bias=True)
    output, grads = run(case.with_batch(mask=torch.zeros_like(case.batch.token_ids)), path)
    assert output.loss == 0
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("field", ["old_logprobs", "ref_logprobs"])
@pytest.mark.parametrize("distance", [100, -100])
def test_a_far_token_stays_finite_and_leaves_the_others_alone(corrected, field, distance):
    case = make_case((2, 2), beta=0.3, use_bias_correction_kl=corrected)
    far = case.with_batch(**{field: getattr(case.batch, field) + distance * torch.tensor([1, 0, 1, 0], device=DEVICE)})
    output, grads = run(far, "torch")
    assert output.loss.isfinite()
    assert all(grad.float().norm().isfinite() for grad in grads)
    assert_all_close([grads[0][1::2]], [reference(case)[1][0][1::2]])
    assert_all_close(run(far, "liger")[1], grads)


class CountMatmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("mm", "addmm", "addmm_")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("trains", "matmuls"), [("both", 3), ("hidden", 2), ("head", 2), ("nothing", 1)])
@pytest.mark.parametrize("level", LEVELS)
def test_only_the_needed_matmuls_run(trains, matmuls, level):
    case = make_case((8, 8), importance_sampling_level=level)
    case.hidden.requires_grad_(trains != "head")
    case.head.weight.requires_grad_(trains != "hidden")
    expected, expected_grads = reference(case)
    with CountMatmuls() as counter, torch.set_grad_enabled(trains != "nothing"):
        loss = compute(case, "torch", chunk_size=8).loss
        if trains != "nothing":
            assert_all_close(torch.autograd.grad(loss, case.leaves), expected_grads)
    assert counter.count == 2 * matmuls
    assert_all_close([loss], [expected.loss])


def test_a_second_backward_is_refused():
    loss = compute(make_case(), "torch").loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="Call it again"):
        loss.backward()
