"""Which PEFT adapters act on each token alone, so that a prompt can be computed once for its whole group."""

from collections.abc import Collection

from torch import nn

_TOKENWISE = ("ADALORA", "IA3", "LOHA", "LOKR", "LORA", "VERA")


def reason_against_adapters(model: nn.Module, served: Collection[str] = _TOKENWISE) -> str | None:
    """Why an adapter rules out a fast path that serves these `peft_type`s, or None."""
    for module in model.modules():
        for config in getattr(module, "peft_config", {}).values():
            if getattr(config, "alora_invocation_tokens", None):
                return "its activated LoRA adapter depends on where its invocation tokens stand"
            if config.peft_type not in served:
                return f"its adapter ({type(config).__name__}) is not LoRA or another kind that this path serves"
    return None
