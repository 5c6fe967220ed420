"""Build the pipeline for a model: take each fast path that proves itself, and say why another is off."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from grpokit import settings
from grpokit.advantages import AdvantageRule
from grpokit.agents import Agent
from grpokit.batching import Batcher
from grpokit.config import GRPOConfig
from grpokit.entropy import EntropyTerms
from grpokit.footprint import measure_footprint
from grpokit.forward import unwrapped
from grpokit.layer_kernels import LayerKernels
from grpokit.loading import Model, stop_token_ids
from grpokit.parallel.launch import Sharding, sharding
from grpokit.parallel.ranks import Ranks, ranks_of
from grpokit.parallel.replicas import Replicas, start_alike
from grpokit.pipeline import Pipeline
from grpokit.planner import Planner
from grpokit.policy import Policy
from grpokit.probes import proven_head, proven_layer_kernels
from grpokit.prompts import PromptReader
from grpokit.reference import Reference
from grpokit.rollout_func import CustomRollouts
from grpokit.routing import router_coefficient
from grpokit.scoring import Rewards, Scorer
from grpokit.sources import SingleTurn, Source, WholeGroups
from grpokit.spans import Span
from grpokit.update import Updater
from grpokit_checkpointing import autocast, disable_checkpointing
from grpokit_generation import Sampler, SamplingConfig
from grpokit_loss import Head, Objective, UnsupportedError, check_liger
from grpokit_packing import unsupported_reason

logger = logging.getLogger("grpokit")


@dataclass(frozen=True, kw_only=True)
class Plugins:
    """The user's own code."""

    rewards: Rewards
    agent: Agent | None
    rollout_func: Callable[[list[Any]], Any] | None
    objective: Objective
    advantages: AdvantageRule


def assemble(
    model: Model, reader: PromptReader, plugins: Plugins, args: GRPOConfig, span: Span, optimizer: Any
) -> Pipeline:
    """The probes see the whole model, and FSDP shards it afterwards."""
    ranks, asked = ranks_of(args), sharding(args)
    start_alike(model, ranks)
    tokenizer, objective, dtype = reader.tokenizer, plugins.objective, settings.autocast_dtype(args)
    sampling = settings.sampling(args, stop_token_ids(model, tokenizer))
    if args.loss_backend == "liger":
        check_liger(objective, model.device)
    balancing = router_coefficient(model, args)
    model.eval()
    disable_checkpointing(model)
    with autocast(model.device, dtype):
        kernels = _layer_kernels(model, args)
        with kernels.active():
            head, packed = _head(model, args), not balancing and _can_pack(model)
    with kernels.active():
        sampler = Sampler(model, sampling, autocast_dtype=dtype)
        if sampler.fallback_reason:
            _try_generate(model, sampling, dtype)
    if sampler.fallback_reason and sampling.cache_implementation in (None, "static") and not plugins.rollout_func:
        logger.warning("Rollouts go through transformers' generate, which is slower: %s", sampler.fallback_reason)
    policy = Policy(
        model=model,
        objective=objective,
        temperature=sampling.temperature,
        autocast_dtype=dtype,
        backend=args.loss_backend,
        head=head,
        head_module=head and next(module for module in model.modules() if _holds(module, head)),
        packed=packed,
        kernels=kernels,
        fp32_head=args.cast_lm_head_to_fp32,
        router_coefficient=balancing,
    )
    entropy = EntropyTerms(args)
    batcher = replace(_batcher(policy, entropy, plugins, args), rank=ranks.index, ranks=ranks.size)
    rows_per_pass = batcher.fixed_rows or (1 if _positions_depend_on_length(model) else None)
    shards = ranks.size if asked else None
    planner = Planner(model, sampler, measure_footprint(policy, batcher, shards or 1), args, rows_per_pass, shards)
    planner.check_fit()
    weights = _weights(model, ranks, asked, optimizer)
    return Pipeline(
        reader=reader,
        sampler=sampler,
        source=_source(model, sampler, planner, reader, plugins, args, span),
        scorer=Scorer(rewards=plugins.rewards, advantages=plugins.advantages, tokenizer=tokenizer, span=span),
        updater=Updater(
            batcher=batcher,
            policy=policy,
            reference=_reference(model, args),
            entropy=entropy,
            planner=planner,
            weights=weights,
            ranks=ranks,
            span=span,
        ),
        span=span,
    )


def _source(
    model: Model,
    sampler: Sampler,
    planner: Planner,
    reader: PromptReader,
    plugins: Plugins,
    args: GRPOConfig,
    span: Span,
) -> Source:
    ranks = ranks_of(args)
    if plugins.agent:
        return WholeGroups(plugins.agent.source(sampler, planner, reader, args, span), ranks)
    if plugins.rollout_func:
        ends, dtype = {*sampler.config.stop_token_ids, reader.tokenizer.pad_token_id}, settings.autocast_dtype(args)
        custom = CustomRollouts(func=plugins.rollout_func, model=model, autocast_dtype=dtype, stop_token_ids=ends)
        return WholeGroups(custom, ranks)
    return SingleTurn(sampler, planner, ranks)


def _weights(model: Model, ranks: Ranks, asked: Sharding | None, optimizer: Any) -> Replicas:
    if asked is None:
        return Replicas(model, ranks)
    from grpokit.parallel.shards import Shards  # FSDP takes a second to import.

    return Shards(model, ranks, asked.reshard_after_forward, optimizer)


def _holds(module: torch.nn.Module, head: Head) -> bool:
    return type(module) is torch.nn.Linear and module.weight is head.weight and module.bias is head.bias


def _batcher(policy: Policy, entropy: EntropyTerms, plugins: Plugins, args: GRPOConfig) -> Batcher:
    objective, foreign = policy.objective, plugins.rollout_func is not None
    # A skipped row's entropy is estimated from its sampler's log-probs, and a rollout_func's may be anything.
    needs_all_rows = objective.beta or objective.policy_loss_func or entropy.needs_all_rows or foreign
    masks_by_sampler = objective.off_policy_mask_threshold is not None and (args.use_vllm or foreign)
    return Batcher(
        objective=objective,
        mask_truncated=args.mask_truncated_completions,
        packed=policy.packed,
        device=policy.model.device,
        skips_idle=not needs_all_rows,
        reads_sampler=bool(objective.sampler_correction or objective.policy_loss_func or masks_by_sampler),
        fixed_rows=args.per_device_train_batch_size if policy.router_coefficient else None,
    )


def _reference(model: Model, args: GRPOConfig) -> Reference | None:
    sync_steps = args.ref_model_sync_steps if args.sync_ref_model else None
    return Reference(model, sync_steps, args.ref_model_mixup_alpha) if args.beta else None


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


def _head(model: Model, args: GRPOConfig) -> Head | None:
    try:
        return proven_head(model, "auto" if args.loss_backend == "liger" else args.loss_backend)
    except UnsupportedError as reason:
        if args.cast_lm_head_to_fp32:
            raise ValueError(f"cast_lm_head_to_fp32 needs a plain head, but {reason}. Leave it unset.") from reason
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
