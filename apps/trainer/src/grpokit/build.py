"""Build the pipeline for a model: its stages, from the settings and the fast paths that the model allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from grpokit.config import GRPOConfig, settings
from grpokit.config.sharding import Sharding, sharding
from grpokit.data.prompts import PromptReader
from grpokit.distributed.ddp import Replicas, start_alike
from grpokit.distributed.partition import pieces_per_group
from grpokit.distributed.ranks import Ranks, ranks_of
from grpokit.memory.footprint import measure_footprint
from grpokit.memory.planner import Planner
from grpokit.model.fast_paths import FastPaths
from grpokit.model.forward import unwrapped
from grpokit.model.places import Model
from grpokit.model.policy import Policy
from grpokit.model.reference import Reference
from grpokit.model.routing import router_coefficient
from grpokit.model.tokenizer import stop_token_ids
from grpokit.rollout.agents import Agent
from grpokit.rollout.custom import CustomRollouts
from grpokit.rollout.sources import RankSource, SingleTurn, WholeGroups
from grpokit.scoring.advantages import AdvantageRule
from grpokit.scoring.scorer import Rewards, Scorer
from grpokit.spans import Span
from grpokit.step import Pipeline
from grpokit.update.batching import Batcher
from grpokit.update.entropy import EntropyTerms
from grpokit.update.updater import Updater
from grpokit_checkpointing import autocast, disable_checkpointing
from grpokit_generation import Sampler
from grpokit_loss import Head, Objective, check_liger


@dataclass(frozen=True, kw_only=True)
class Plugins:
    """The user's own code."""

    rewards: Rewards
    agent: Agent | None
    rollout_func: Callable[[list[Any]], Any] | None
    objective: Objective
    advantages: AdvantageRule


def assemble(
    model: Model,
    reader: PromptReader,
    plugins: Plugins,
    args: GRPOConfig,
    span: Span,
    *,
    optimizer: Any,
    trains: bool,
    stop_if_asked: Callable[[], None],
) -> Pipeline:
    """The probes see the whole model, and FSDP shards it afterwards."""
    ranks, asked = ranks_of(args), sharding(args)
    start_alike(model, ranks)
    tokenizer, paths = reader.tokenizer, FastPaths(model, args)
    stops = stop_token_ids(model, tokenizer)
    sampling = settings.sampling(args, stops)
    policy = _policy(model, plugins.objective, sampling.temperature, paths, args)
    with policy.kernels.active():
        sampler = paths.sampler(sampling, replaced=plugins.rollout_func is not None)
    entropy = EntropyTerms(args)
    batcher = replace(_batcher(policy, entropy, plugins, args), rank=ranks.index, ranks=ranks.size)
    rows_per_pass = batcher.fixed_rows or (1 if _positions_depend_on_length(model) else None)
    shards = ranks.size if asked else None
    planner = Planner(model, sampler, measure_footprint(policy, batcher, shards or 1), args, rows_per_pass, shards)
    if trains:
        planner.check_fit()
    sampler.on_step = stop_if_asked
    source = eval_source = _source(model, sampler, planner, reader, plugins, args, span)
    if eval_args := settings.for_evaluation(args):
        with policy.kernels.active():
            own = Sampler(model, settings.sampling(eval_args, stops), autocast_dtype=policy.autocast_dtype)
        own.on_step = stop_if_asked
        eval_source = _source(model, own, planner.sampling_with(own, eval_args), reader, plugins, eval_args, span)
    if args.reward_workers:
        paths.reasons["Scoring during the rollout"] = _why_scoring_waits(source, sampler, args)
    weights = _weights(model, ranks, asked, optimizer)
    return Pipeline(
        reader=reader,
        sampler=sampler,
        source=source,
        eval_source=eval_source,
        scorer=Scorer(
            rewards=plugins.rewards,
            advantages=plugins.advantages,
            tokenizer=tokenizer,
            span=span,
            workers=args.reward_workers,
            chunk_size=args.reward_chunk_size,
            timeout=args.reward_timeout,
        ),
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
        refill_rounds=args.dynamic_sampling_max_rounds if args.dynamic_sampling else None,
        fast_paths=paths.reasons,
    )


def _policy(model: Model, objective: Objective, temperature: float, paths: FastPaths, args: GRPOConfig) -> Policy:
    if args.loss_backend == "liger":
        check_liger(objective, model.device)
    balancing, dtype = router_coefficient(model, args), settings.autocast_dtype(args)
    model.eval()
    disable_checkpointing(model)
    with autocast(model.device, dtype):
        kernels = paths.layer_kernels()
        with kernels.active():
            head, packed = paths.head(), paths.can_pack(bool(balancing))
            fused_layers = paths.fused_layers(packed)
    return Policy(
        model=model,
        objective=objective,
        temperature=temperature,
        autocast_dtype=dtype,
        backend=args.loss_backend,
        head=head,
        head_module=head and next(module for module in model.modules() if _holds(module, head)),
        packed=packed,
        kernels=kernels,
        fused_layers=fused_layers,
        fp32_head=args.cast_lm_head_to_fp32,
        router_coefficient=balancing,
    )


def _source(
    model: Model,
    sampler: Sampler,
    planner: Planner,
    reader: PromptReader,
    plugins: Plugins,
    args: GRPOConfig,
    span: Span,
) -> RankSource:
    ranks = ranks_of(args)
    if plugins.agent:
        return WholeGroups(plugins.agent.source(sampler, planner, reader, args, span), ranks)
    if plugins.rollout_func:
        ends, dtype = {*sampler.config.stop_token_ids, reader.tokenizer.pad_token_id}, settings.autocast_dtype(args)
        custom = CustomRollouts(func=plugins.rollout_func, model=model, autocast_dtype=dtype, stop_token_ids=ends)
        return WholeGroups(custom, ranks)
    return SingleTurn(sampler, planner, ranks)


def _why_scoring_waits(source: RankSource, sampler: Sampler, args: GRPOConfig) -> str | None:
    if not isinstance(source, SingleTurn) or sampler.fallback_reason:
        return "it needs single turns on the engine"
    groups = (args.generation_batch_size or 0) // args.num_generations
    return (
        "groups are cut across ranks" if pieces_per_group(groups, args.num_generations, args.world_size) > 1 else None
    )


def _weights(model: Model, ranks: Ranks, asked: Sharding | None, optimizer: Any) -> Replicas:
    if asked is None:
        return Replicas(model, ranks)
    from grpokit.distributed.fsdp import Shards  # FSDP takes a second to import.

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


def _positions_depend_on_length(model: Model) -> bool:
    """Such rotary embeddings rescale with the longest row of a batch, so a row's neighbours would change it."""
    rope = str(getattr(unwrapped(model).config.get_text_config(), "rope_parameters", None))
    return "dynamic" in rope or "longrope" in rope
