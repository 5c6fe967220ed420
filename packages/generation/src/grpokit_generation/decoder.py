"""The model's forward pass over the engine's cache. Nothing else in the engine calls the model."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from grpokit_generation.attention import Extension, ExtensionAttention, Layer, PrefillAttention
from grpokit_generation.cache import Cache
from grpokit_generation.fused import MOST_PROMPT_TOKENS, MOST_ROWS, Block, fused_forward, read_blocks
from grpokit_generation.model_state import attention_set_to, replace
from grpokit_generation.rows import Rows, upload
from grpokit_generation.support import Unsupported
from grpokit_generation.weights import LowPrecisionWeights, fingerprint, swap_in_lean_lora

Attention = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]

# transformers builds no mask for an implementation that has no mask function, so the forward never waits for the host.
_IMPLEMENTATION = "grpokit_generation"
_HARMLESS_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


class _Pass:
    """One forward's attention. It reaches the layers as a keyword argument and checks what they ask for."""

    def __init__(self, attention: Attention, cache: Cache) -> None:
        self._attention = attention
        self._shape = cache.shape
        self.layers: list[Layer] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        scale, window, softcap = (options.pop(name, None) for name in ("scaling", "sliding_window", "softcap"))
        for name, option in options.items():
            unset = option is None or (isinstance(option, int | float) and not option)
            if not (unset or name in _HARMLESS_ARGUMENTS or (name == "is_causal" and option is True)):
                raise Unsupported(f"the model's attention takes {name!r}, which the engine does not implement")
        layers, kv_heads, head_dim = self._shape
        if len(self.layers) == layers or key.shape != value.shape or key.shape[1::2] != (kv_heads, head_dim):
            raise Unsupported("the model's keys and values do not have the shape that its config gives")
        scale = head_dim**-0.5 if scale is None else float(scale)
        self.layers.append(Layer(len(self.layers), scale, window, softcap))
        return self._attention(self.layers[-1], query, key, value)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    current = options.pop("grpokit_pass", None)
    if current is None:
        raise Unsupported("the model does not hand keyword arguments on to its attention")
    return current(query, key, value, {**options, "attention_mask": attention_mask}), None


class Decoder:
    """Runs the model's stock modules with the engine's attention. Its passes work inside `installed`."""

    def __init__(
        self,
        model: Any,
        cache: Cache,
        decode_attention: Callable[[Cache, Rows], Attention],
        autocast_dtype: torch.dtype | None,
        fuse: bool = False,
    ) -> None:
        """With `fuse`, a model that allows it runs through `fused_forward` in place of its modules."""
        self._fuse, self.fused, self._has_fused = fuse, False, False
        self._blocks: list[Block] = []
        self._layers: list[Layer] = []  # What each layer asked of its attention in the last forward.
        self._model = model
        self._cache = cache
        self._decode_attention = decode_attention
        self._low_precision = None if autocast_dtype is None else LowPrecisionWeights(autocast_dtype)

    @contextmanager
    def installed(self) -> Iterator[Hashable]:
        """Take the model over, with its present weights. Yields what changes when graphs must be captured again."""
        AttentionInterface.register(_IMPLEMENTATION, _attend)
        modules, dtype = list(self._model.modules()), self._cache.dtype
        with attention_set_to(modules, _IMPLEMENTATION), ExitStack() as stack:
            for module in modules:
                if isinstance(module, PreTrainedModel):  # This check reads the tokens on the host.
                    replace(stack, vars(module), "warn_if_padding_and_no_attention_mask", lambda *_: None)
            if self._low_precision:
                self._low_precision.swap_in(stack, modules)
            blocks = read_blocks(self._model, modules, dtype) if self._fuse else None
            replace(stack, vars(self), "_blocks", blocks or [])
            self.fused = bool(blocks)
            self._has_fused |= self.fused
            swap_in_lean_lora(stack, modules, dtype)
            yield self.fused, self._cache.has_had_long_rows, fingerprint(modules)

    def fuses_for_the_first_time(self) -> bool:
        """Whether whatever kept the model from the fused step so far, such as a hook, is gone."""
        if not self._fuse or self._has_fused:
            return False
        with self.installed():
            return self.fused

    def prefill(self, prompts: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        """Fill each prompt's slots from its start, and return the logits after it: [prompts, vocabulary]."""
        attention = PrefillAttention(self._cache, [len(prompt) for prompt in prompts], starts)
        tokens = upload([token for prompt in prompts for token in prompt], self._cache.header.device)
        if self._blocks and self._layers and len(tokens) <= MOST_PROMPT_TOKENS:
            return fused_forward(self._model, self._blocks, self._layers, tokens, attention.positions, attention)
        return self._forward(tokens[None], attention.positions[None], attention, attention.last)[0]

    def extend(self, extensions: Sequence[Extension]) -> Tensor:
        """Feed each row several tokens, store their keys and values, and return the last logits: [rows, vocabulary]."""
        attention = ExtensionAttention(self._cache, extensions)
        tokens = upload([token for row in extensions for token in row.tokens], self._cache.header.device)
        return self._forward(tokens[None], attention.positions[None], attention, attention.last)[0]

    def decode(self, rows: Rows) -> Tensor:
        """Feed each row's newest token, store its keys and values, and return the logits: [rows, vocabulary].

        CUDA graphs capture this, so it may read nothing on the host.
        """
        attention = self._decode_attention(self._cache, rows)
        if self._blocks and self._layers and len(rows.token) <= MOST_ROWS:
            return fused_forward(self._model, self._blocks, self._layers, rows.token, rows.position, attention)
        return self._forward(rows.token[:, None], rows.position[:, None], attention, 0)[:, 0]

    def _forward(self, tokens: Tensor, positions: Tensor, attention: Attention, keep: Tensor | int) -> Tensor:
        current = _Pass(attention, self._cache)
        output = self._model(
            input_ids=tokens,
            position_ids=positions,
            use_cache=False,
            logits_to_keep=keep,
            return_dict=True,
            grpokit_pass=current,
        )
        if len(current.layers) != self._cache.shape.layers:
            raise Unsupported("not every layer of the model uses transformers' attention interface")
        self._layers = current.layers
        return output.logits
