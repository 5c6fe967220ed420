"""Optimizer steps on fp32 copies of half-precision weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from grpokit_checkpointing.adamw import compact_masters, step_in_one_pass
from grpokit_checkpointing.remainders import MASTER, REMAINDER, master_of

HALF = (torch.bfloat16, torch.float16)
# Smaller tensors cost more to launch kernels for than to read, so they are compared in one batch.
SMALL = 1 << 20
# The most entries whose gradients are held in fp32 at once, unless one tensor has more.
BUCKET = 1 << 27


def keep_master_weights(optimizer: Optimizer, *, compact: bool = False) -> Optimizer:
    """Make an optimizer step on fp32 copies of its bf16 and fp16 parameters, and round the result into them in place.

    Without this, an update below half the spacing of a weight's dtype is lost. Use the optimizer that is returned,
    which is the same one if it has no such parameter. With `compact`, the one-pass AdamW keeps only the 16 bits of
    each copy that its bf16 parameter lacks.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"keep_master_weights takes a torch optimizer, not a {type(optimizer).__name__}.")
    if isinstance(optimizer, MasterWeights) or not _half_parameters(optimizer):
        return optimizer
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS evaluates the model within a step, so it cannot use master weights: train in float32.")
    return MasterWeights(optimizer, compact)


class MasterWeights(Optimizer):
    """Between steps the groups hold the model's own parameters, and each master is one more entry in their state."""

    def __init__(self, optimizer: Optimizer, compact: bool = False) -> None:
        # The base constructor would create groups, state and hooks, and the wrapped optimizer's must be the only ones.
        vars(self).update(optimizer=optimizer, compact=compact)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Schedulers and accelerate patch `step`. The rest, such as GradScaler's `found_inf`, is for the real optimizer.
        vars(self if name == "step" else self.optimizer)[name] = value

    def __delattr__(self, name: str) -> None:
        del vars(self if name == "step" else self.optimizer)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.optimizer, self.compact)

    def __repr__(self) -> str:
        return f"MasterWeights({self.optimizer!r})"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Masters are whole here. Those made from remainders are in host memory, as the device may have no room."""
        held = {weight: state for weight, state in self.state.items() if REMAINDER in state}
        try:
            for weight, state in held.items():
                self.state[weight] = whole = dict(state)
                whole[MASTER] = master_of(weight, whole.pop(REMAINDER), "cpu")
            return self.optimizer.state_dict()
        finally:
            self.state.update(held)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch casts loaded state to its parameter's dtype, so it must see fp32 parameters. Views take no memory.
        stand_ins = {
            weight: torch.empty((), dtype=torch.float32, device=weight.device).expand(weight.shape)
            for weight in _half_parameters(self.optimizer)
        }
        with _substituted(self.optimizer, stand_ins):
            self.optimizer.load_state_dict(state_dict)
        if self.compact:
            compact_masters(self.optimizer)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            weights = [weight for weight in _half_parameters(self.optimizer) if weight.grad is not None]
            alone = _steps_each_alone(self.optimizer)
            done = step_in_one_pass(self.optimizer, weights, self.compact) if alone else set()
            first, *others = _buckets([weight for weight in weights if weight not in done]) if alone else [weights]
            elsewhere = done.union(*others)
            with _restricted(self.optimizer, lambda parameter: parameter not in elsewhere):
                self._step(first)
            for bucket in others:
                with _restricted(self.optimizer, set(bucket).__contains__):
                    self._step(bucket)
        return loss

    def _step(self, weights: list[Tensor]) -> None:
        masters = [self._master(weight) for weight in weights]
        _adopt_outside_changes(masters, weights)
        # The fp32 gradients hang on aliases of the masters, and are freed with them.
        aliases = [master.detach().requires_grad_() for master in masters]
        for alias, gradient in zip(aliases, _in_float32([weight.grad for weight in weights]), strict=True):
            alias.grad = gradient
        try:
            # Optimizers take an empty state as their cue to initialise it.
            for weight in weights:
                del self.state[weight][MASTER]
            with _substituted(self.optimizer, dict(zip(weights, aliases, strict=True))):
                self.optimizer.step()
        finally:
            for weight, master in zip(weights, masters, strict=True):
                self.state[weight][MASTER] = master
        _copy(weights, masters)

    def _master(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if REMAINDER in state:
            state[MASTER] = master_of(weight, state[REMAINDER], weight.device)
            del state[REMAINDER]
        if MASTER not in state:
            # Some optimizers, such as Adagrad, create their state on construction, in the weight's dtype.
            state.update({k: v.float() for k, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF})
            state[MASTER] = weight.detach().float()
        return state[MASTER]


def _half_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.dtype in HALF]


def _steps_each_alone(optimizer: Optimizer) -> bool:
    """Whether several steps over parts of the parameters are sure to equal one step over all."""
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and not hooked


def _buckets(weights: list[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = [[]]
    size = 0
    for weight in weights:
        if size and size + weight.numel() > BUCKET:
            buckets.append([])
            size = 0
        buckets[-1].append(weight)
        size += weight.numel()
    return buckets


@contextmanager
def _restricted(optimizer: Optimizer, keep: Callable[[Tensor], bool]) -> Iterator[None]:
    whole = [list(group["params"]) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"][:] = filter(keep, group["params"])
    try:
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, whole, strict=True):
            group["params"][:] = parameters


@contextmanager
def _substituted(optimizer: Optimizer, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    def replace(mapping: dict[Tensor, Tensor]) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [mapping.get(parameter, parameter) for parameter in group["params"]]
        state = {mapping.get(key, key): value for key, value in optimizer.state.items()}
        optimizer.state.clear()
        optimizer.state.update(state)

    replace(stand_ins)
    try:
        yield
    finally:
        replace({stand_in: original for original, stand_in in stand_ins.items()})


def _in_float32(gradients: list[Any]) -> list[Tensor]:
    copies = [g.float() if g.is_sparse else torch.empty_like(g, dtype=torch.float32) for g in gradients]
    _copy([copy for copy in copies if not copy.is_sparse], [g for g in gradients if not g.is_sparse])
    return copies


def _adopt_outside_changes(masters: list[Tensor], weights: list[Tensor]) -> None:
    """Where a weight is no longer its master rounded, someone else wrote it, and their value wins.

    Values are compared because a write through `.data` leaves no other trace, and on the device to avoid a sync.
    """
    for batch_masters, batch_weights in _batches(masters, weights):
        small_masters, small_weights = [], []
        for master, weight in zip(batch_masters, batch_weights, strict=True):
            if master.numel() >= SMALL:
                _adopt(master, weight)
            else:
                small_masters.append(master)
                small_weights.append(weight)
        if small_masters:
            joined = torch.cat([master.flatten() for master in small_masters])
            _adopt(joined, torch.cat([weight.flatten() for weight in small_weights]))
            parts = joined.split([master.numel() for master in small_masters])
            torch._foreach_copy_(small_masters, [p.view(m.shape) for p, m in zip(parts, small_masters, strict=True)])


def _adopt(master: Tensor, weight: Tensor) -> None:
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for batch_targets, batch_sources in _batches(targets, sources):
        torch._foreach_copy_(batch_targets, batch_sources)


def _batches(left: list[Tensor], right: list[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """This rank's shards of each pair, grouped as the multi-tensor kernels need them."""
    batches: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for pair in zip(left, right, strict=True):
        for side, tensor in zip(batches[pair[0].device, pair[0].dtype, pair[1].dtype], pair, strict=True):
            side.append(tensor.to_local() if hasattr(tensor, "to_local") else tensor)
    return iter(batches.values())
