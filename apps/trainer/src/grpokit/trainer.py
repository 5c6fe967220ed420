"""`GRPOTrainer`: a shell that plugs the pipeline into `transformers.Trainer`. The algorithm is in `pipeline.py`."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer
from peft import PeftConfig, PeftModel
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from grpokit import checks as inputs
from grpokit.build import Plugins, assemble
from grpokit.checkpoint import resume as resuming
from grpokit.checkpoint.recipe import recipe_of
from grpokit.checkpoint.state import Progress
from grpokit.config import GRPOConfig, settings, trl_fields
from grpokit.data.prompts import PromptReader, Rows
from grpokit.data.schedule import Schedule, derive_seed, schedule_of
from grpokit.data.streams import Stream, is_stream
from grpokit.hf import callbacks as upstream
from grpokit.hf.attributes import Mirrors, with_mirrors
from grpokit.hf.checkpointer import DurableTrainer
from grpokit.metrics.evaluation import ComputeMetrics, evaluation_metrics
from grpokit.metrics.health import Health
from grpokit.model import loading
from grpokit.reporting.console import LogPrinter, ProgressBar
from grpokit.reporting.journal import Journal
from grpokit.reporting.model_card import Card
from grpokit.reporting.runlog import RunLog
from grpokit.rollout.agents import load_agent
from grpokit.rollout.custom import bound_to
from grpokit.scoring.advantages import AdvantageFunc, AdvantageRule
from grpokit.scoring.blame import blaming_last
from grpokit.scoring.scorer import RewardFunc, load_rewards
from grpokit.scoring.sharing import check_same_data
from grpokit.update import checks as guards
from grpokit_checkpointing import keep_master_weights
from grpokit_profiling import Profiler, profiling_context

logger = logging.getLogger("grpokit")


@with_mirrors
class GRPOTrainer(DurableTrainer):
    """Train a causal language model with Group Relative Policy Optimization.

    Args:
        model: A Hub id, a folder, a transformers model or a PEFT model.
        reward_funcs: A function (sync or async), a reward model or its id, or a list of them. A function is called by
            keyword with `prompts`, `completions`, `completion_ids`, `trainer_state`, `log_metric`, `log_extra` and the
            dataset's other columns, and returns one number, or None, per completion.
        args: The settings.
        train_dataset: A `datasets.Dataset`, a streaming one or a list of dicts. Its `prompt` is text or chat messages.
        eval_dataset: The same, or a dict of them by name.
        processing_class: The tokenizer. Default: the one stored with the model.
        reward_processing_classes: The tokenizers of reward models, in the order of `reward_funcs`.
        callbacks, optimizers: As for `transformers.Trainer`.
        quantization_config: Loads a model id quantized, to train an adapter on it.
        peft_config: Trains an adapter, such as LoRA, in place of the model's weights.
        tools: Functions that the model may call.
        rollout_func: `(prompts, trainer) -> dict` samples in the trainer's place.
        environment_factory: Makes the environment of a completion, whose methods are its tools.
        policy_loss_func: `grpokit_loss.PolicyTokens -> [tokens]` replaces the policy term of `loss_type`.
        advantage_func: `rewards [groups, num_generations] -> advantages` of the same shape.
        compute_metrics: Gets an evaluation's completions and rewards, and returns more metrics as a dict.
    """

    args: GRPOConfig
    train_dataset: Any
    eval_dataset: Any
    compute_metrics: Any
    model: loading.Model

    def __init__(
        self,
        model: loading.Model | str,
        reward_funcs: RewardFunc | Sequence[RewardFunc] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | Mapping[str, Rows] | None = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., Any] | None = None,
        environment_factory: Any = None,
        *,
        policy_loss_func: settings.PolicyLossFunc | None = None,
        advantage_func: AdvantageFunc | None = None,
        compute_metrics: ComputeMetrics | None = None,
    ) -> None:
        guards.check_overrides(type(self))
        model = str(model) if isinstance(model, Path) else model
        args = inputs.config_for(model, args)
        agent = load_agent(tools, environment_factory)
        inputs.check_arguments(args, model, peft_config, agent, rollout_func, compute_metrics)
        self._plugins = Plugins(
            objective=settings.objective(args, policy_loss_func),
            advantages=AdvantageRule(args.scale_rewards, args.multi_objective_aggregation, advantage_func),
            rewards=load_rewards(reward_funcs, reward_processing_classes, args, agent.reward_funcs if agent else ()),
            agent=agent,
            rollout_func=None if rollout_func is None else bound_to(self, rollout_func),
        )
        if train_dataset is None and agent:
            train_dataset = agent.default_rows(args)
        reader = inputs.checked_reader(model, processing_class, train_dataset, eval_dataset, self._plugins, args)
        self.profiler, self._card = Profiler(), Card()
        with RunLog.early_warnings() as warnings:
            trl_fields.announce(args, has_tools=agent is not None)
            set_seed(args.seed)
            model = loading.load_model(model, args, peft_config, quantization_config).model
            data = {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "processing_class": reader.tokenizer}
            with upstream.keeping_use_cache(model):
                super().__init__(model, args, callbacks=callbacks, optimizers=optimizers, **data)
            self._build_pipeline(reader)
        self.compute_metrics = compute_metrics
        self._add_observers(warnings)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` is a folder, True for the newest whole one, or "auto" for that if any."""
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        with self._runlog.recording(), self._ranks.together():
            folder, changes = self._get_ready(resume)
            if changes:
                logger.warning("This run will differ from the one that wrote %s: %s.", folder, "; ".join(changes))
            self._health = Health(self.args, self._pipeline.scorer.names, self._plugins.rewards.weights)
            with (
                blaming_last(self._plugins.rewards, self._ranks, self._weights, self.args.reward_timeout),
                self._running(folder),
                self._hooks.training(self.args),
                self.profiler.activate(),
                self._capped(),
            ):
                return super().train(str(folder) if folder else None, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        return upstream.ticks(self._schedule.slots_per_epoch)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Wait for the last batch of an optimizer step, then do the whole step's work."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        if callable(resume := getattr(self.optimizer, "train", None)):
            resume()  # Schedule-free optimizers hold other weights outside training.
        self._mirrors.check()
        with self._stoppable(step=True):
            report = self._pipeline.step(self._train_rows, self._schedule, self.state, self.accelerator.backward)
        skipped = not self._finite.check(self.state.global_step + 1, self.accelerator.scaler)
        self._runlog.add_step(report, self.state, self._journal.add_step(report, self.state, skipped))
        self._health.check(report, self.state, self.optimizer, self._finite.all_zero)
        return torch.tensor(report.loss, device=self.args.device)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """Batches of prompts, each as large as a training rollout at least, and with the same seeds every time."""
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        if eval_dataset is None:
            raise ValueError("There is nothing to evaluate on. Pass eval_dataset to GRPOTrainer or to evaluate.")
        eval_dataset = list(eval_dataset) if is_stream(eval_dataset) else eval_dataset
        self._check_rows(eval_dataset, "eval_dataset")
        check_same_data(len(eval_dataset), self._ranks)
        draws: Any = [(index, derive_seed(self.args.seed, 0, index)) for index in range(len(eval_dataset))]
        rows = max(self.args.per_device_eval_batch_size * self._ranks.size, self.args.generation_batch_size or 0)
        size = max(1, rows // settings.eval_group_size(self.args))
        return DataLoader(draws, size, collate_fn=lambda batch: self._pipeline.reader.read(eval_dataset, batch))

    def evaluation_loop(
        self, dataloader: DataLoader[Any], *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        if callable(pause := getattr(self.optimizer, "eval", None)):
            pause()
        self.callback_handler.eval_dataloader = dataloader
        reports = []
        with self._ranks.together(), self._stoppable(step=False), self._journal.timings_apart(), self._span("evaluate"):
            for prompts in dataloader:
                reports.append(self._pipeline.evaluate(prompts, settings.eval_group_size(self.args), self.state))
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            threshold = 1.0 if self.args.pass_threshold is None else self.args.pass_threshold
            found = evaluation_metrics(reports, self._pipeline.scorer.names, threshold, self.compute_metrics)
        groups = [scored for report in reports for scored in report.groups]
        self._journal.add_evaluation(groups, metric_key_prefix, self.state)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in found.items()}
        return EvalLoopOutput(None, None, metrics, num_samples=len(groups))  # type: ignore[arg-type]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._journal.take(self.state))
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with self._card.refreshed(self, None if _internal_call else output_dir):
            super().save_model(output_dir, _internal_call)

    def create_model_card(  # type: ignore[override]
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | Sequence[str] | None = None
    ) -> None:
        """Write README.md in `output_dir`. Saving does so too, unless the file is one of your own."""
        self._card = self._card.updated(model_name=model_name, dataset_name=dataset_name, tags=tags)
        self._card.write(self, self.args.output_dir)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if self._ranks.is_main:
            self._runlog.keep_report_private()
        return super().push_to_hub(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("GRPO has no labels to predict. Use evaluate, with log_completions to see samples.")

    def _build_pipeline(self, reader: PromptReader) -> None:
        upstream.scale_fp16_on_cpu(self.accelerator, self.args)
        with self._ranks.together():
            self._pipeline = assemble(
                self.model,
                reader,
                self._plugins,
                self.args,
                self._span,
                optimizer=self.optimizer,
                trains=self.train_dataset is not None,
                stop_if_asked=self._stop_if_asked,
            )
        self._weights = self._pipeline.updater.weights
        if self._ranks.index:  # The user's rewards and rollouts may draw from the global generators.
            set_seed(derive_seed(self.args.seed, 0, self._ranks.index) % 2**32)

    def _add_observers(self, early_warnings: Sequence[str]) -> None:
        args, names = self.args, self._pipeline.scorer.names
        self._mirrors = Mirrors(args, self._plugins.rewards, self._pipeline.sampler.config)
        self._finite = guards.FiniteGradients([weight for weight in self.model.parameters() if weight.requires_grad])
        self._journal = Journal(args, names, self.profiler)
        self._runlog = RunLog(args, names, self.profiler, early_warnings)
        self._hooks = upstream.Hooks(self.accelerator, self._span, self._after_step)
        self.callback_handler.callbacks.insert(0, self._hooks)
        if self._ranks.is_main:
            self.add_callback(self._runlog)
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        self.add_callback(LogPrinter() if args.disable_tqdm else ProgressBar(self._journal.latest))

    @property
    def _schedule(self) -> Schedule:
        if self.train_dataset is None:
            raise ValueError("There is nothing to train on. Pass train_dataset to GRPOTrainer.")
        return schedule_of(self.args, None if is_stream(self.train_dataset) else len(self.train_dataset))

    def _get_ready(self, resume: str | Path | bool | None) -> tuple[Path | None, list[str]]:
        """The checks and set-up before a run. Returns the checkpoint to resume, and what has changed since it."""
        rows, schedule, self._pipeline.progress, changes = self.train_dataset, self._schedule, Progress(), []
        self._train_rows: Rows = Stream(rows, schedule, self._check_rows) if is_stream(rows) else rows
        check_same_data(schedule.prompts, self._ranks)
        self._recipe = recipe_of(self.args, self.model, self._plugins, rows)
        if folder := resuming.find_checkpoint(resume, self.args):
            resuming.check_same_kind(folder, isinstance(self.model, PeftModel), "Use the first run's LoRA settings.")
            changes = resuming.load_pipeline(self._pipeline, schedule, self._recipe, folder)
        self._check_output(folder)
        if not isinstance(self.optimizer, AcceleratedOptimizer):  # as it is after an earlier run
            optimizer = self.optimizer or self.create_optimizer()
            guards.check_optimizer(optimizer, self.model)
            self.optimizer = keep_master_weights(optimizer) if self.args.master_weights else optimizer
        return folder, changes

    def _capped(self) -> AbstractContextManager[None]:
        return self._pipeline.updater.planner.capped(foreign_rollouts=self._plugins.rollout_func is not None)

    def _after_step(self, step: int) -> None:
        if reference := self._pipeline.updater.reference:
            reference.after_step(step)
        self._between_steps = True

    def _save_state(self, folder: Path) -> None:
        resuming.save_pipeline(self._pipeline, self._schedule, self._recipe, folder, self.state.global_step)

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        with self._stop_point(anywhere=name in ("scoring", "tools", "reset")), profiling_context(self, name):
            yield

    def _check_rows(self, rows: Rows, name: str) -> None:
        inputs.check_rows(rows, name, self._plugins, self.args)
