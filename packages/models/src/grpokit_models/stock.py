"""Is it stock? A fast path may stand in for a module only if it knows what the module computes."""

from torch import nn

# Liger, transformers' Hub kernels and grpokit's fused layers compute the same as the code that they replace.
_STOCK_PACKAGES = ("transformers.", "torch.", "liger_kernel.", "kernels.", "grpokit_packing.")
# Its hooks only collect outputs on request, and stay for good once a call has asked for hidden states or router logits.
_CAPTURING = "transformers.utils.output_capturing"


def is_stock_module(module: nn.Module, kind: str, *, hooks_allowed: bool = False) -> bool:
    """Whether its class has `kind` in its name and runs stock code, with no hook and no patch but Liger's."""
    patch = vars(module).get("forward")
    if patch is not None and not _origin(patch).startswith("liger_kernel."):
        return False
    if is_hooked(module) and not hooks_allowed:
        return False
    return kind in type(module).__name__ and is_stock_code(type(module).forward)


def is_stock_code(function: object) -> bool:
    """Whether a function, and all that it wraps, comes from torch, transformers or their kernels."""
    wrapped = getattr(function, "__wrapped__", None)
    return _origin(function).startswith(_STOCK_PACKAGES) and (wrapped is None or is_stock_code(wrapped))


def is_altered(module: nn.Module) -> bool:
    """Whether this instance may compute anything but its class's `forward`."""
    return "forward" in vars(module) or is_hooked(module)


def is_hooked(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return any(_origin(hook) != _CAPTURING for hook in module._forward_hooks.values())


def _origin(function: object) -> str:
    """The module that defines it. That is not its `__module__`, which `functools.wraps` copies."""
    return str(getattr(function, "__globals__", {}).get("__name__") or type(function).__module__)
