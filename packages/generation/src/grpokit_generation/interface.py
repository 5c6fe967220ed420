"""The engine's attention as an implementation in transformers' attention interface."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from grpokit_generation.attention import AttentionLayer
from grpokit_generation.support import Unsupported
from grpokit_models import RECURRENCE_ARGUMENT, Attention, ModelSpec

# transformers builds no mask for an implementation that has no mask function, so the forward never waits for the host.
IMPLEMENTATION = "grpokit_generation"
_HARMLESS_ARGUMENTS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "logits_to_keep",
    RECURRENCE_ARGUMENT,
}

Backend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]  # (layer, query, key, value) -> output


class AttentionPass:
    """One forward's attention. It reaches the layers as a keyword argument and checks what they ask for."""

    def __init__(self, backend: Backend, spec: ModelSpec, first_layer: int = 0) -> None:
        self.backend = backend
        mixers = enumerate((layer.mixer for layer in spec.layers), first_layer)
        self._described = [(number, mixer) for number, mixer in mixers if isinstance(mixer, Attention)]
        self.layers: list[AttentionLayer] = []  # What each layer so far has asked for. They hold no weights.

    @property
    def is_complete(self) -> bool:
        return len(self.layers) == len(self._described)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        scale = options.pop("scaling", None)
        window = options.pop("sliding_window", None)
        softcap = options.pop("softcap", None)
        sinks = options.pop("s_aux", None)
        _refuse_unknown_options(options)
        if self.is_complete:
            raise Unsupported("the model attends more often than its config has attention layers")
        number, described = self._described[len(self.layers)]
        if key.shape != value.shape or key.shape[1::2] != (described.kv_heads, described.head_dim):
            raise Unsupported("the model's keys and values do not have the shape that its config gives")
        if described.window not in (None, window):  # No probe is long enough to show a window that only a mask holds.
            raise Unsupported("the model does not hand its sliding window on to its attention")
        scale = described.head_dim**-0.5 if scale is None else float(scale)
        self.layers.append(AttentionLayer(number, scale, window, softcap))
        return self.backend(self.layers[-1]._replace(sinks=sinks), query, key, value)


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """The function that is registered as `IMPLEMENTATION`."""
    current = options.pop("grpokit_pass", None)
    if current is None:
        raise Unsupported("the model does not hand keyword arguments on to its attention")
    return current(query, key, value, {**options, "attention_mask": attention_mask}), None


def _refuse_unknown_options(options: dict[str, Any]) -> None:
    for name, option in options.items():
        unset = option is None or (isinstance(option, int | float) and not option)
        if not (unset or name in _HARMLESS_ARGUMENTS or (name == "is_causal" and option is True)):
            raise Unsupported(f"the model's attention takes {name!r}, which the engine does not implement")
