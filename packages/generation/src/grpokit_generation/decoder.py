"""The model's forward pass over the engine's cache. Nothing else in the engine calls the model."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from grpokit_generation.attention import AttentionLayer
from grpokit_generation.cache import Cache
from grpokit_generation.experts import DecodeExperts
from grpokit_generation.fusing import fusable_weights
from grpokit_generation.interface import IMPLEMENTATION, AttentionPass, Backend, attend
from grpokit_generation.prefill import PrefillAttention
from grpokit_generation.recurrence import SequenceRecurrence
from grpokit_generation.scheduler import Prefix
from grpokit_generation.steps import Step
from grpokit_generation.support import Unsupported
from grpokit_generation.transfers import upload
from grpokit_generation.weights import LowPrecisionWeights, fingerprint, swap_in_lean_lora
from grpokit_models import (
    RECURRENCE_ARGUMENT,
    ImageLayout,
    Recurrence,
    Run,
    attention_implementation,
    describe,
    patch,
    recurrent_layers,
)

if TYPE_CHECKING:
    from grpokit_generation.fused import FusedStep


class Decoder:
    """Runs the model's stock modules with the engine's attention. Its passes work inside `installed`."""

    def __init__(
        self,
        model: Any,
        cache: Cache,
        autocast_dtype: torch.dtype | None,
        fuse: bool = False,
        experts: DecodeExperts | None = None,
        first_layer: int = 0,
    ) -> None:
        """With `fuse`, the parts that allow it run through a `FusedStep` in place of their modules.

        The model's layers are those of the cache from `first_layer` on.
        """
        self._model = model
        self._spec = describe(model.config)
        self.has_spatial_positions = bool(self._spec.images and self._spec.images.spatial_positions)
        self._cache = cache
        self._first_layer = first_layer
        self.experts = experts or DecodeExperts(model, cache.dtype, with_kernels=False, enabled=False)
        self._low_precision = None if autocast_dtype is None else LowPrecisionWeights(autocast_dtype)
        self._layers: list[AttentionLayer] | None = None  # What each attention asked for in the last forward.
        # A config may ask for the balancing loss in every pass, which would wait for the host.
        asks = getattr(model.config.get_text_config(), "output_router_logits", False)
        self._options = {"output_router_logits": False} if asks else {}
        self._fuse = fuse
        self._fused_step: FusedStep | None = None  # It holds the weights, so it lives only inside `installed`.
        self._has_fused = False
        self.fused = False  # Whether the last installation had a fused step.

    @contextmanager
    def installed(self) -> Iterator[Hashable]:
        """Take the model over, with its present weights. Yields what changes when graphs must be captured again."""
        AttentionInterface.register(IMPLEMENTATION, attend)
        modules = list(self._model.modules())
        dtype = self._cache.dtype
        with attention_implementation(self._model, IMPLEMENTATION), ExitStack() as stack:
            for module in modules:
                if isinstance(module, PreTrainedModel):  # This check reads the tokens on the host.
                    patch(stack, vars(module), "warn_if_padding_and_no_attention_mask", lambda *_: None)
            if self._low_precision:
                self._low_precision.swap_in(stack, modules)
            experts = self.experts.install(stack)
            weights = fusable_weights(self._model, self._spec, dtype) if self._fuse else []
            self.fused = bool(weights)
            self._has_fused |= self.fused
            if weights:
                from grpokit_generation.fused import FusedStep  # It imports Triton.

                patch(stack, vars(self), "_fused_step", FusedStep(self._model, self._spec, weights, dtype))
            if self._cache.state_pools:
                stack.enter_context(recurrent_layers(self._model))
            swap_in_lean_lora(stack, modules, dtype)
            fused_parts = tuple(layer and (layer.mixer is not None, layer.mlp is not None) for layer in weights)
            yield fused_parts, experts, fingerprint(modules)

    def fuses_for_the_first_time(self) -> bool:
        """Whether whatever kept the model from the fused step so far, such as a hook, is gone."""
        if not self._fuse or self._has_fused:
            return False
        with self.installed():
            return self.fused

    def prefill(self, prefixes: Sequence[Prefix]) -> PrefillAttention:
        """Store their keys, values and states."""
        self.experts.widths = None
        lengths, pages = [len(prefix.tokens) for prefix in prefixes], [prefix.pages or [] for prefix in prefixes]
        runs = [Run(len(prefix.tokens), prefix.images) for prefix in prefixes]
        images = ImageLayout(self._model, runs) if any(run.images for run in runs) else None
        attention = PrefillAttention(self._cache, lengths, pages, images.blocks if images else None)
        recurrence = SequenceRecurrence.of_prompts(self._cache, lengths, pages) if self._cache.state_pools else None
        tokens = upload([token for prefix in prefixes for token in prefix.tokens], self._cache.device)
        # The fused step knows one position a token.
        may_fuse = not (self._spec.borrows_keys or (images and self.has_spatial_positions))
        with self._showing(images):
            inputs = {"input_ids": tokens[None], "logits_to_keep": 1}
            self._forward(inputs, attention.positions[None], attention, recurrence, may_fuse)
        for prefix, shift in zip(prefixes, images.shifts if images else (), strict=False):
            prefix.shift = shift
        return attention

    def decode(self, step: Step, attention: Backend, recurrence: Recurrence | None = None) -> Tensor:
        """The logits after each of the step's tokens. CUDA graphs capture this, so it may read nothing on the host."""
        self.experts.widths = step.widths
        inputs = {"input_ids": step.tokens[:, None], "logits_to_keep": 1}
        return self._forward(inputs, step.positions[:, None], attention, recurrence, may_fuse=True).logits[:, 0]

    def hidden_states(self, embeds: Tensor, positions: Tensor, attention: Backend, widths: Tensor | None) -> Tensor:
        """Of a model that has attention in every layer and no head, in a step or with no `widths` in a prefill."""
        self.experts.widths = widths
        return self._forward({"inputs_embeds": embeds}, positions, attention, None, may_fuse=True).last_hidden_state

    def _showing(self, images: ImageLayout | None) -> AbstractContextManager[object]:
        if images is None:
            return nullcontext()
        body = self._model.get_decoder()
        return body.register_forward_pre_hook(lambda _, args, inputs: (args, images.join(inputs)), with_kwargs=True)

    def _forward(
        self,
        inputs: dict[str, Any],
        positions: Tensor,
        attention: Backend,
        recurrence: Recurrence | None,
        may_fuse: bool,
    ) -> Any:
        current = AttentionPass(attention, self._spec, self._first_layer)
        with ExitStack() as stack:
            # The first forward runs the model's own modules, to learn what their attention asks for.
            if may_fuse and self._fused_step and self._layers is not None:
                stack.enter_context(self._fused_step.active(self._layers, positions))
            output = self._model(
                **inputs,
                position_ids=positions,
                use_cache=False,
                return_dict=True,
                grpokit_pass=current,
                **self._options,
                **({RECURRENCE_ARGUMENT: recurrence} if recurrence else {}),
            )
        if not current.is_complete:
            raise Unsupported("not every layer of the model uses transformers' attention interface")
        self._layers = current.layers
        return output
