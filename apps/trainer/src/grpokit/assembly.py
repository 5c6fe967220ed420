"""Build the pipeline for a model: take each fast path that proves itself, and say why another is off."""

import logging
from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerBase

from grpokit import settings
from grpokit.agents import Agent
from grpokit.batching import Batcher
from grpokit.config import GRPOConfig
from grpokit.footprint import measure_footprint
from grpokit.forward import unwrapped
from grpokit.layer_kernels import LayerKernels
from grpokit.loading import Model, stop_token_ids
from grpokit.pipeline import Pipeline
from grpokit.planner import Planner
from grpokit.policy import Policy
from grpokit.probes import proven_head, proven_layer_kernels
from grpokit.prompts import PromptReader
from grpokit.reference import Reference
from grpokit.scoring import Rewards, Scorer
from grpokit.sources import SingleTurn
from grpokit.spans import Span
from grpokit_checkpointing import autocast, disable_checkpointing
from grpokit_generation import Sampler, SamplingConfig
from grpokit_loss import Head, UnsupportedError, check_liger
from grpokit_packing import unsupported_reason

logger = logging.getLogger("grpokit")


def assemble(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    reader: PromptReader,
    rewards: Rewards,
    agent: Agent | None,
    args: GRPOConfig,
    span: Span,
) -> Pipeline:
    objective, dtype = settings.objective(args), settings.autocast_dtype(args)
    sampling = settings.sampling(args, stop_token_ids(model, tokenizer))
    if args.loss_backend == "liger":
        check_liger(objective, model.device)
    if getattr(model.config.get_text_config(), "router_aux_loss_coef", None):
        logger.warning("This mixture-of-experts model trains without its router's load-balancing loss.")
    model.eval()
    disable_checkpointing(model)
    with autocast(model.device, dtype):
        kernels = _layer_kernels(model, args)
        with kernels.active():
            head, packed = _head(model, args.loss_backend), _can_pack(model)
    with kernels.active():
        sampler = Sampler(model, sampling, autocast_dtype=dtype)
        if sampler.fallback_reason:
            _try_generate(model, sampling, dtype)
    if sampler.fallback_reason and sampling.cache_implementation in (None, "static"):
        logger.warning("Rollouts go through transformers' generate, which is slower: %s", sampler.fallback_reason)
    policy = Policy(
        model=model,
        objective=objective,
        temperature=sampling.temperature,
        autocast_dtype=dtype,
        backend=args.loss_backend,
        head=head,
        packed=packed,
        kernels=kernels,
    )
    batcher = Batcher(
        objective=objective, mask_truncated=args.mask_truncated_completions, packed=packed, device=model.device
    )
    planner = Planner(model, sampler, measure_footprint(policy, batcher), args, _positions_depend_on_length(model))
    planner.check_fit()
    return Pipeline(
        reader=reader,
        sampler=sampler,
        source=agent.source(sampler, planner, reader, args, span) if agent else SingleTurn(sampler, planner),
        scorer=Scorer(rewards=rewards, advantages=settings.advantages(args), tokenizer=tokenizer, span=span),
        batcher=batcher,
        policy=policy,
        reference=Reference(model) if objective.beta else None,
        planner=planner,
        span=span,
    )


def _layer_kernels(model: Model, args: GRPOConfig) -> LayerKernels:
    if args.use_liger_kernel is False:
        return LayerKernels()
    if model.device.type != "cuda":
        if args.use_liger_kernel:
            logger.warning("Liger's layer kernels are off: they need a CUDA device.")
        return LayerKernels()
    try:
        return proven_layer_kernels(model, args.liger_kernel_config or {})
    except UnsupportedError as reason:
        logger.warning("Liger's layer kernels are off: %s", reason)
        return LayerKernels()


def _try_generate(model: Model, sampling: SamplingConfig, dtype: torch.dtype | None) -> None:
    """transformers checks some of its options only when it generates."""
    if sampling.generation_kwargs or sampling.cache_implementation not in (None, "static"):
        try:
            Sampler(model, replace(sampling, max_new_tokens=2), autocast_dtype=dtype).sample([[1, 1]], 1, seeds=[0])
        except (ImportError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"transformers cannot generate with cache_implementation={sampling.cache_implementation!r} and "
                f"generation_kwargs={dict(sampling.generation_kwargs or {})}. Change or drop them. Cause: {error}"
            ) from error


def _head(model: Model, backend: str) -> Head | None:
    try:
        return proven_head(model, "auto" if backend == "liger" else backend)
    except UnsupportedError as reason:
        logger.warning("The fused head is off, so the loss holds the model's full logits: %s", reason)
        return None


def _can_pack(model: Model) -> bool:
    if reason := unsupported_reason(model):
        logger.warning("Packing is off, so the update runs on padded batches, which is slower: %s", reason)
    return reason is None


def _positions_depend_on_length(model: Model) -> bool:
    """Such rotary embeddings rescale with the longest row of a batch, so a row's neighbours would change it."""
    rope = str(getattr(unwrapped(model).config.get_text_config(), "rope_parameters", None))
    return "dynamic" in rope or "longrope" in rope
