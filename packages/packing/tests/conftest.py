import pytest
import torch

from grpokit_models import tiny_model
from grpokit_packing import pack, packed_attention


@pytest.fixture
def tiny():
    """Build a random model whose sliding windows, where it has any, are shorter than the tests' rows."""

    def build(family, dtype=torch.float64, **overrides):
        torch.manual_seed(0)
        return tiny_model(family, **overrides).to(dtype).train()

    return build


@pytest.fixture
def rollout():
    """Draw groups of token ids from (prompt length, completion lengths) pairs. The pad id turns up throughout."""

    def draw(shapes=((7, (6, 1, 9, 2)), (3, (1, 1)), (4, ()), (1, (8, 0, 3)), (5, (4,)))):
        generator = torch.Generator().manual_seed(0)

        def ids(count):
            return torch.randint(-8, 64, (count,), generator=generator).clamp(min=0).tolist()

        return [ids(prompt) for prompt, _ in shapes], [[ids(length) for length in rows] for _, rows in shapes]

    return draw


@pytest.fixture
def assert_same(monkeypatch):
    """Compare to fp64 precision. Models cast to fp32 for their norms and softmaxes, so those casts are widened."""
    monkeypatch.setattr(torch, "float32", torch.float64)
    monkeypatch.setattr(torch, "float", torch.float64)
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    return _assert_same


def _assert_same(actual, expected):
    for name, ours, theirs in zip(("log-probs", "gradients"), actual, expected, strict=True):
        error = (ours - theirs).norm() / theirs.norm()
        assert error < 1e-12, f"{name} are off by {error:.2e}"


def _backward(model, scored):
    """Backpropagate a weighted sum from each forward pass. Return all log-probs and gradients, flattened."""
    model.zero_grad()
    found = {}
    for logits, targets, rows, lengths in scored:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        logps = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
        weights = torch.cat([(torch.arange(n) + 3 * g + 7 * m).cos() for (g, m), n in zip(rows, lengths, strict=True)])
        (logps * weights.to(logps)).sum().backward()
        found.update(zip(rows, logps.detach().split(lengths), strict=True))
    grads = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return torch.cat([found[row] for row in sorted(found)]).double(), torch.cat(grads).double()


@pytest.fixture
def unbatched():
    def run(model, prompts, completions):
        def scored():
            for group, prompt in enumerate(prompts):
                for member, row in enumerate(completions[group]):
                    ids = torch.tensor(prompt + row, device=model.device)
                    logits = model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
                    yield logits, ids[len(prompt) :], [(group, member)], [len(row)]

        return _backward(model, scored())

    return run


@pytest.fixture
def packed():
    def run(model, prompts, completions, budget=None):
        def scored():
            for batch in pack(prompts, completions, token_budget=budget):
                batch = batch.to(model.device)
                logits = model(**batch.model_inputs(), logits_to_keep=batch.predictors).logits[0]
                yield logits, batch.target_ids, batch.rows, batch.lengths

        with packed_attention(model):
            return _backward(model, scored())

    return run
