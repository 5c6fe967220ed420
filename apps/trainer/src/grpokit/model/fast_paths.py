"""Take each fast path that proves itself on a model, and keep the reason why another is off."""

import logging
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from grpokit.config import GRPOConfig, settings
from grpokit.model.origin import Origin
from grpokit.model.places import Model
from grpokit.model.probes import proven_head, proven_layer_kernels
from grpokit_generation import Sampler, SamplingConfig
from grpokit_loss import Head, UnsupportedError
from grpokit_models import (
    MULTI_TOKEN_PREFIX,
    DeltaRule,
    Images,
    MultiTokenHead,
    Patches,
    Routers,
    describe,
    has_experts,
    read_routers,
    reason_against_delta_kernels,
    unwrap,
)
from grpokit_packing import FusedLayers, GroupedExperts, unsupported_reason

logger = logging.getLogger("grpokit")

_NO_GPU = "they need a CUDA device"


class FastPaths:
    def __init__(self, model: Model, args: GRPOConfig, origin: Origin, images: Images | None) -> None:
        """`images` are a sample of the dataset's, for the probes."""
        self._model, self._args, self._origin, self._images = model, args, origin, images
        self.multi_token_head: MultiTokenHead | None = None
        self.reasons: dict[str, str | None] = {}  # None for a path that is on

    def sampler(self, sampling: SamplingConfig, tokenizer: PreTrainedTokenizerBase, replaced: bool) -> Sampler:
        """`replaced` says that a rollout_func samples instead."""
        self.multi_token_head = None if replaced else self._multi_token_head()
        sampler = new_sampler(self._model, sampling, tokenizer, self._args, self.multi_token_head)
        if self.multi_token_head and not sampler.drafts_with_head:
            self.multi_token_head = None
            self.reasons["Multi-token head"] = sampler.fallback_reason or "it failed the engine's probe"
        if reason := sampler.fallback_reason:
            _try_generate(self._model, sampling, tokenizer, self._args)
        if reason and sampling.cache_implementation in (None, "static") and not replaced:
            logger.warning("Rollouts go through transformers' generate, which is slower: %s", reason)
        if has_experts(self._model):
            self._check_replay("rollout_func samples instead" if replaced else sampler.no_routes_reason)
        if replaced:
            self.reasons["Rollout engine"] = self.reasons["CUDA graphs"] = "rollout_func samples instead"
            return sampler
        self.reasons["Rollout engine"] = reason
        self.reasons["CUDA graphs"] = None
        self.check_graphs(sampler)
        return sampler

    def check_graphs(self, sampler: Sampler) -> None:
        """A capture can fail in any rollout, and decoding then goes on without graphs."""
        if self.reasons["CUDA graphs"] is None and sampler.no_graphs_reason:
            self.reasons["CUDA graphs"] = sampler.no_graphs_reason
            if self._model.device.type == "cuda" and not sampler.fallback_reason:
                logger.warning("Decoding runs without CUDA graphs, which is slower: %s", sampler.no_graphs_reason)

    def _multi_token_head(self) -> MultiTokenHead | None:
        """Only a checkpoint that has one lists this path."""
        if not (tensors := self._origin.tensors_under(MULTI_TOKEN_PREFIX)):
            return None
        asked, head, reason = self._args.draft_tokens, None, None
        if asked == 0:
            reason = "draft_tokens is 0"
        elif asked is None and self._model.device.type != "cuda":
            reason = "only a GPU drafts by default"
        else:
            try:
                head = MultiTokenHead(self._model.config, tensors)
            except UnsupportedError as error:
                reason = str(error)
        self.reasons["Multi-token head"] = reason
        return head

    def _check_replay(self, reason: str | None) -> None:
        if reason and self._args.routing_replay:
            logger.warning("Routing replay is off, so the update may pick other experts than the sampler: %s", reason)
        self.reasons["Routing replay"] = reason if self._args.routing_replay else "routing_replay is off"

    def routers(self) -> Routers | None:
        """The sampler reads them too, and says why it cannot."""
        try:
            return read_routers(self._model)
        except UnsupportedError:
            return None

    def grouped_experts(self) -> GroupedExperts | None:
        if not has_experts(self._model):
            return None
        experts = GroupedExperts(self._model)
        self.reasons["Grouped experts"] = experts.unsupported_reason
        return None if experts.unsupported_reason else experts

    def layer_kernels(self) -> Patches:
        asked = self._args.use_liger_kernel
        kernels = Patches()
        reason = None
        if asked is False:
            reason = "use_liger_kernel is off"
        elif self._model.device.type != "cuda":
            reason = _NO_GPU
        else:
            try:
                kernels = proven_layer_kernels(self._model, self._args.liger_kernel_config or {}, self._images)
            except UnsupportedError as error:
                asked, reason = True, str(error)
        if asked and reason:
            logger.warning("Liger's layer kernels are off: %s", reason)
        self.reasons["Liger's layer kernels"] = reason
        return kernels

    def head(self) -> Head | None:
        args, self.reasons["Fused head"] = self._args, None
        try:
            return proven_head(self._model, "auto" if args.loss_backend == "liger" else args.loss_backend)
        except UnsupportedError as reason:
            if args.cast_lm_head_to_fp32:
                raise ValueError(f"cast_lm_head_to_fp32 needs a plain head, but {reason}. Leave it unset.") from reason
            logger.warning("The fused head is off, so the loss holds the model's full logits: %s", reason)
            self.reasons["Fused head"] = str(reason)
            return None

    def can_pack(self, own_balancing_loss: bool) -> bool:
        reason: str | None = "the experts' balancing loss needs whole batches; router_aux_loss_coef=0 drops it"
        if not own_balancing_loss and (reason := unsupported_reason(self._model, self._images)):
            logger.warning("Packing is off, so the update runs on padded batches, which is slower: %s", reason)
        self.reasons["Packing"] = reason
        return reason is None

    def fused_layers(self, packed: bool) -> FusedLayers | None:
        """Only a few architectures have them, so it takes no warning to go without."""
        if not packed or self._args.use_liger_kernel is False:
            self.reasons["Fused layers"] = "use_liger_kernel is off" if packed else "they are part of packing"
            return None
        layers = FusedLayers(self._model)
        self.reasons["Fused layers"] = layers.unsupported_reason
        return None if layers.unsupported_reason else layers

    def check_delta_kernels(self, packed: bool) -> None:
        """Only a model with the gated delta rule lists this path. It warns by itself."""
        model = unwrap(self._model)
        dtype = settings.autocast_dtype(self._args) or model.dtype
        for layer in describe(model.config).layers:
            if isinstance(rule := layer.mixer, DeltaRule):
                heads = rule.key_heads, rule.key_dim, rule.value_heads, rule.value_dim
                reason = "they are part of packing"
                self.reasons["Delta rule kernels"] = (
                    reason_against_delta_kernels(model.device, dtype, heads) if packed else reason
                )


def new_sampler(
    model: Model,
    sampling: SamplingConfig,
    tokenizer: PreTrainedTokenizerBase,
    args: GRPOConfig,
    head: MultiTokenHead | None = None,
) -> Sampler:
    dtype = settings.autocast_dtype(args)
    return Sampler(
        model,
        sampling,
        tokenizer=tokenizer,
        autocast_dtype=dtype,
        draft_tokens=args.draft_tokens,
        record_routes=args.routing_replay,
        multi_token_head=head,
    )


def _try_generate(model: Model, sampling: SamplingConfig, tokenizer: PreTrainedTokenizerBase, args: GRPOConfig) -> None:
    """transformers checks some of its options only when it generates."""
    if sampling.generation_kwargs or sampling.cache_implementation not in (None, "static"):
        try:
            new_sampler(model, replace(sampling, max_new_tokens=2), tokenizer, args).sample([[1, 1]], 1, seeds=[0])
        except (ImportError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"transformers cannot generate with cache_implementation={sampling.cache_implementation!r} and "
                f"generation_kwargs={dict(sampling.generation_kwargs or {})}. Change or drop them. Cause: {error}"
            ) from error
