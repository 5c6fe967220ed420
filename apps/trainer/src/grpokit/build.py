"""Build the algorithm's stages for a model, from the settings and the fast paths that the model allows."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from grpokit.config import GRPOConfig, settings
from grpokit.config.sharding import sharding
from grpokit.data.prompts import PromptReader
from grpokit.distributed.ddp import Replicas, start_alike
from grpokit.distributed.partition import pieces_per_group
from grpokit.distributed.ranks import Ranks, ranks_of
from grpokit.memory.footprint import measure_footprint
from grpokit.memory.planner import Planner
from grpokit.model.fast_paths import FastPaths, new_sampler
from grpokit.model.multimodal import encoder_weights
from grpokit.model.places import Model
from grpokit.model.policy import Policy
from grpokit.model.reference import Reference
from grpokit.model.routing import prepare_for_own_loss, router_coefficient, without_router_logits
from grpokit.model.tokenizer import stop_token_ids
from grpokit.plugins import Plugins
from grpokit.records import Span
from grpokit.retries import Retries
from grpokit.rollout.custom import CustomRollouts
from grpokit.rollout.sampler import GroupSampler
from grpokit.rollout.sources import RankSource, SingleTurn, WholeGroups
from grpokit.scoring.judge import Judge
from grpokit.scoring.scorer import Scorer
from grpokit.step import Algorithm
from grpokit.update.batching import Batcher
from grpokit.update.entropy import EntropyTerms
from grpokit.update.updater import Updater
from grpokit_checkpointing import autocast, disable_checkpointing
from grpokit_generation import Sampler
from grpokit_loss import Head, Objective, check_liger
from grpokit_models import Patches, length_dependent_rope, without_failing_fla

_NEEDS_ENGINE = "it needs the rollout engine"


@dataclass(frozen=True, kw_only=True)
class Builder:
    model: Model
    args: GRPOConfig
    reader: PromptReader
    plugins: Plugins
    paths: FastPaths
    span: Span
    stop_if_asked: Callable[[], None]

    def build(self, optimizer: Any, trains: bool) -> Algorithm:
        """The probes see the whole model, and FSDP shards it afterwards."""
        model, args, ranks = self.model, self.args, ranks_of(self.args)
        start_alike(model, ranks)
        tokenizer = self.reader.tokenizer
        stops = stop_token_ids(model, tokenizer)
        sampling = settings.sampling(args, stops)
        policy = _policy(model, self.plugins.objective, sampling.temperature, self.paths, args)
        with policy.kernels.active():
            engine = self.paths.sampler(sampling, tokenizer, replaced=self.plugins.rollout_func is not None)
        entropy = EntropyTerms(args)
        batcher = _batcher(policy, entropy, self.plugins, args)
        planner = self._planner(policy, batcher, engine)
        if trains:
            planner.check_fit()

        lockstep = False
        if self.plugins.agent and self.plugins.agent.has_tools:
            reason = _why_lockstep(policy, batcher, args)
            self.paths.reasons["Decoding during tool calls"] = reason or (engine.fallback_reason and _NEEDS_ENGINE)
            lockstep = reason is not None
        source = eval_source = self._source(engine, planner, args, lockstep)
        eval_engine = engine
        if eval_args := settings.for_evaluation(args):
            with policy.kernels.active():
                eval_sampling = settings.sampling(eval_args, stops)
                eval_engine = new_sampler(model, eval_sampling, tokenizer, args, self.paths.multi_token_head)
            eval_source = self._source(eval_engine, planner.sampling_with(eval_engine, eval_args), eval_args, lockstep)
        if args.reward_workers:
            self.paths.reasons["Scoring during the rollout"] = _why_scoring_waits(self.plugins, engine, args)

        weights = _weights(model, ranks, args, optimizer)
        sampler = GroupSampler(
            source=source,
            foreign=self.plugins.rollout_func is not None,
            engine=engine,
            group_size=args.num_generations,
            policy=policy,
            weights=weights,
            span=self.span,
        )
        updater = Updater(
            batcher=batcher,
            policy=policy,
            reference=_reference(model, args),
            entropy=entropy,
            planner=planner,
            weights=weights,
            ranks=ranks,
            span=self.span,
        )
        eval_size = settings.eval_group_size(args)
        return Algorithm(
            sampler=sampler,
            eval_sampler=replace(sampler, source=eval_source, engine=eval_engine, group_size=eval_size),
            scorer=self._scorer(),
            updater=updater,
            dynamic_rounds=args.dynamic_sampling_max_rounds if args.dynamic_sampling else None,
        )

    def _planner(self, policy: Policy, batcher: Batcher, engine: Sampler) -> Planner:
        rows_per_pass = batcher.fixed_rows
        if not rows_per_pass and length_dependent_rope(self.model.config):
            rows_per_pass = 1  # Positions rescale with the longest row of a batch, so neighbours would change a row.
        shards = self.args.world_size if sharding(self.args) else None
        footprint = measure_footprint(policy, shards or 1)
        foreign = self.plugins.rollout_func is not None
        return Planner(self.model, engine, footprint, self.args, rows_per_pass, shards, foreign)

    def _source(self, engine: Sampler, planner: Planner, args: GRPOConfig, lockstep: bool) -> RankSource:
        engine.on_step = self.stop_if_asked
        ranks = ranks_of(args)
        if self.plugins.agent:
            return WholeGroups(
                self.plugins.agent.source(engine, planner, self.reader, args, self.span, lockstep), ranks
            )
        if self.plugins.rollout_func:
            custom = CustomRollouts(
                func=self.plugins.rollout_func,
                model=self.model,
                autocast_dtype=settings.autocast_dtype(args),
                tokenizer=self.reader.tokenizer,
                stop_token_ids={*engine.config.stop_token_ids, self.reader.tokenizer.pad_token_id},
                stop_strings=engine.config.stop_strings,
            )
            return WholeGroups(custom, ranks)
        return SingleTurn(engine, planner, ranks)

    def _scorer(self) -> Scorer:
        around_rewards = self.plugins.agent.around_rewards if self.plugins.agent else nullcontext
        timeout = None if self.args.reward_workers else self.args.reward_timeout  # The pool keeps the time itself.
        retries = Retries(self.args.max_retries, self.args.retry_seconds)
        return Scorer(
            judge=Judge(self.plugins.rewards, self.reader.tokenizer, self.span, around_rewards, retries, timeout),
            rule=self.plugins.advantages,
            ranks=ranks_of(self.args),
            device=self.model.device,
            workers=self.args.reward_workers,
            chunk_size=self.args.reward_chunk_size,
            timeout=self.args.reward_timeout,
        )


def _policy(model: Model, objective: Objective, temperature: float, paths: FastPaths, args: GRPOConfig) -> Policy:
    if args.loss_backend == "liger":
        check_liger(objective, model.device)
    balancing, dtype = router_coefficient(model, args), settings.autocast_dtype(args)
    model.eval()
    disable_checkpointing(model)
    with autocast(model.device, dtype):
        kernels = Patches(
            without_failing_fla(model).entries + paths.layer_kernels().entries + without_router_logits(model).entries
        )
        with kernels.active():
            routers, experts = paths.routers(), paths.grouped_experts()
            if own_loss := bool(balancing) and routers is None:
                prepare_for_own_loss(args)
            head, packed = paths.head(), paths.can_pack(own_loss)
            fused_layers = paths.fused_layers(packed)
            paths.check_delta_kernels(packed)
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
        experts=experts,
        routers=routers,
        fp32_head=args.cast_lm_head_to_fp32,
        router_coefficient=balancing,
    )


def _why_lockstep(policy: Policy, batcher: Batcher, args: GRPOConfig) -> str | None:
    """Outside lockstep rounds, the tools' timing decides which rows share a batch, and so how they are rounded."""
    if args.tool_workers == 0:
        return "tool_workers is 0"
    if args.full_determinism:
        return "full_determinism is on"
    if policy.model.device.type != "cpu":
        return None
    if batcher.reads_sampler:
        return "the loss may read the sampler's log-probs, and a run on a CPU repeats exactly"
    if (policy.autocast_dtype or policy.model.dtype).itemsize < 4:
        return "16-bit rounding would change tokens, and a run on a CPU repeats exactly"
    return None


def _why_scoring_waits(plugins: Plugins, sampler: Sampler, args: GRPOConfig) -> str | None:
    if plugins.rollout_func or sampler.fallback_reason:
        return _NEEDS_ENGINE
    if plugins.agent:
        return "tool_workers is 0" if args.tool_workers == 0 else None
    groups = (args.generation_batch_size or 0) // args.num_generations
    if pieces_per_group(groups, args.num_generations, args.world_size) > 1:
        return "groups are cut across ranks"
    return None


def _weights(model: Model, ranks: Ranks, args: GRPOConfig, optimizer: Any) -> Replicas:
    if (asked := sharding(args)) is None:
        return Replicas(model, ranks)
    from grpokit.distributed.fsdp import Shards  # FSDP takes a second to import.

    return Shards(model, ranks, asked.reshard_after_forward, optimizer, encoder_weights(model))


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
        skips_zero_advantage=not needs_all_rows,
        reads_sampler=bool(objective.sampler_correction or objective.policy_loss_func or masks_by_sampler),
        fixed_rows=args.per_device_train_batch_size if policy.router_coefficient and not policy.routers else None,
        routed=policy.routers is not None,
        balanced=bool(policy.routers and policy.router_coefficient),
        rank=args.process_index,
        ranks=args.world_size,
    )


def _reference(model: Model, args: GRPOConfig) -> Reference | None:
    sync_steps = args.ref_model_sync_steps if args.sync_ref_model else None
    return Reference(model, sync_steps, args.ref_model_mixup_alpha) if args.beta else None
