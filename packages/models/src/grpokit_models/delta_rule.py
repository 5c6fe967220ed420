"""The gated delta rule over sequences that lie end to end.

For each value head, a token with unit key k and value v turns the state S [Dk, Dv] into
`S' = decay * S + beta * k (v - decay * k S)`, and its unit query q reads `q S' / sqrt(Dk)`.
Shapes: T tokens, N sequences, K key heads of width Dk, and V value heads of width Dv.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from grpokit_models.torch_delta_rule import torch_delta_rule
from grpokit_models.triton_trial import reason_against_triton

Heads = tuple[int, int, int, int]  # K, Dk, V, Dv
Rule = Callable[[Sequence[Tensor], Sequence[int], Tensor], tuple[Tensor, Tensor]]

_TRIAL_LENGTHS = (150, 1, 64, 41)
_TRIAL_RESULTS = (
    "output",
    "last state",
    *(f"gradient of {name}" for name in ("q", "k", "v", "decay", "beta", "state")),
)
_ROUNDING_STEPS = 4  # The kernels round their intermediates to the inputs' type.


def gated_delta_rule(
    query: Tensor,  # [T, K, Dk]
    key: Tensor,  # [T, K, Dk]
    value: Tensor,  # [T, V, Dv]
    log_decay: Tensor,  # [T, V]
    beta: Tensor,  # [T, V]
    lengths: Sequence[int],
    states: Tensor | None = None,  # [N, V, Dk, Dv] before each sequence; zeros by default
) -> tuple[Tensor, Tensor]:
    """The outputs [T, V, Dv] in the values' type, and the states after each sequence, in at least float32."""
    if states is None:
        states = value.new_zeros(len(lengths), value.shape[1], key.shape[2], value.shape[2])
    states = states.to(torch.promote_types(value.dtype, torch.float32))
    heads = key.shape[1], key.shape[2], value.shape[1], value.shape[2]
    rule: Rule = torch_delta_rule
    if all(lengths) and reason_against_delta_kernels(value.device, value.dtype, heads) is None:
        from grpokit_models.fla_delta_rule import fla_delta_rule

        rule = fla_delta_rule
    return rule((query, key, value, log_decay, beta), lengths, states)


@cache
def reason_against_delta_kernels(device: torch.device, dtype: torch.dtype, heads: Heads) -> str | None:
    """Why `gated_delta_rule` runs in plain torch, or None once fla's kernels have matched it in both directions."""
    if reason := reason_against_triton(device):
        return reason
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the kernels need bfloat16 or float16, and the layers run in {dtype}"
    if reason := _try_kernels(device, dtype, heads):
        warnings.warn(f"The gated delta rule runs in plain torch, which is slower: {reason}.", stacklevel=1)
    return reason


def _try_kernels(device: torch.device, dtype: torch.dtype, heads: Heads) -> str | None:
    if find_spec("fla") is None:
        return "fla-core is not installed"
    try:
        from grpokit_models.fla_delta_rule import fla_delta_rule

        errors = trial_errors(fla_delta_rule, device, dtype, heads)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # fla and Triton's compiler fail in any way they like.
        return f"a trial of fla raised {type(error).__name__}: {error!s:.300}"
    for name, size in errors.items():
        if not size <= _ROUNDING_STEPS * torch.finfo(dtype).eps:
            return f"fla's {name} is off by {size:.2g} of its norm"
    return None


def trial_errors(rule: Rule, device: torch.device, dtype: torch.dtype, heads: Heads) -> dict[str, float]:
    """The relative error of each result and gradient, against plain torch in float32."""
    # The first call comes from inside some forward pass, whose modes and hooks must not apply here.
    own_hooks = saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_hooks:
        tensors = _trial_tensors(device, dtype, heads)
        actual = _differentiated(rule, tensors)
        expected = _differentiated(torch_delta_rule, [one.float() for one in tensors])
    pairs = zip(_TRIAL_RESULTS, actual, expected, strict=True)
    return {name: float((ours - exact).norm() / exact.norm()) for name, ours, exact in pairs}


def _trial_tensors(device: torch.device, dtype: torch.dtype, heads: Heads) -> list[Tensor]:
    """The five inputs, the first states, and the gradients of the output and of the last states."""
    key_heads, key_dim, value_heads, value_dim = heads
    generator = torch.Generator().manual_seed(0)
    tokens = sum(_TRIAL_LENGTHS)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    query, key = draw(2, tokens, key_heads, key_dim).to(dtype)
    value, output_grad = draw(2, tokens, value_heads, value_dim).to(dtype)
    states, states_grad = draw(2, len(_TRIAL_LENGTHS), value_heads, key_dim, value_dim)
    rates = torch.logspace(-3, 0, value_heads, device=device)  # Some heads remember across chunks.
    log_decay = -rates * draw(tokens, value_heads).exp()
    beta = draw(tokens, value_heads).sigmoid().to(dtype)
    # Queries are scaled by this, so that both of these gradients weigh alike.
    return [query, key, value, log_decay, beta, states, output_grad, states_grad * key_dim**-0.5]


def _differentiated(rule: Rule, tensors: list[Tensor]) -> list[Tensor]:
    leaves = [one.detach().requires_grad_() for one in tensors[:6]]
    results = rule(leaves[:5], _TRIAL_LENGTHS, leaves[5])
    return [one.detach() for one in (*results, *torch.autograd.grad(results, leaves, tensors[6:]))]
