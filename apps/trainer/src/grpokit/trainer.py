"""`GRPOTrainer`: a shell that plugs the algorithm into `transformers.Trainer`. The algorithm is in `step.py`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer
from peft import PeftConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.utils.quantization_config import QuantizationConfigMixin

from grpokit import checks
from grpokit.build import Builder
from grpokit.checkpoint.model_files import ModelWriter
from grpokit.checkpoint.output import OutputFolder
from grpokit.checkpoint.recipe import recipe_of
from grpokit.checkpoint.resume import Run, find_checkpoint
from grpokit.checkpoint.stopping import Stopper
from grpokit.config import GRPOConfig, settings, trl_fields
from grpokit.data.evaluation import evaluation_batches
from grpokit.data.schedule import derive_seed
from grpokit.data.streams import GivenRows
from grpokit.distributed.ranks import ranks_of
from grpokit.hf import callbacks as hooks
from grpokit.hf.attributes import TrlValues, add_trl_attributes
from grpokit.hf.hub import Hub
from grpokit.hf.overrides import Overrides, check_upstream
from grpokit.memory.estimate import check_before_loading
from grpokit.metrics.evaluation import ComputeMetrics, Evaluator
from grpokit.model.fast_paths import FastPaths
from grpokit.model.loading import load_model
from grpokit.model.origin import Origin
from grpokit.model.places import Model, processor_files
from grpokit.plugins import Plugins
from grpokit.reporting.observers import Observers
from grpokit.reporting.runlog import RunLog
from grpokit.rollout.agents import load_agent
from grpokit.rollout.agents.environments import EnvironmentFactory
from grpokit.rollout.custom import bound_to
from grpokit.scoring.advantages import AdvantageFunc, AdvantageRule
from grpokit.scoring.blame import blaming_last
from grpokit.scoring.loading import RewardFunc, load_rewards
from grpokit.update.checks import FiniteGradients, check_optimizer
from grpokit_checkpointing import keep_master_weights
from grpokit_models import Images
from grpokit_profiling import Profiler, profiling_context

Resume = str | Path | bool | None


class GRPOTrainer(Overrides):
    """Train a causal language or vision-language model with Group Relative Policy Optimization.

    Args:
        model: A Hub id, a folder, a transformers model or a PEFT model. An adapter goes on training.
        reward_funcs: A function (sync or async), a reward model or its id, or a list of them. A function is called by
            keyword with `prompts`, `completions`, `completion_ids`, `trainer_state`, `log_metric`, `log_extra` and the
            dataset's other columns, and returns one number, or None, per completion.
        args: The settings.
        train_dataset: A `datasets.Dataset`, a streaming one or a list of dicts. Its `prompt` is text or chat messages.
            For a vision-language model, a column `image` or `images` may go with the messages.
        eval_dataset: The same, or a dict of them by name.
        processing_class: The tokenizer or processor. Default: the one stored with the model.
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

    Attributes:
        fast_paths: For each fast path, None if it is on, or the reason why it is off.
        algorithm: The stages of a step.
        profiler: The timings of those stages.
    """

    train_dataset: Any
    eval_dataset: Any
    compute_metrics: Any

    def __init__(
        self,
        model: Model | str,
        reward_funcs: RewardFunc | Sequence[RewardFunc] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: GivenRows | None = None,
        eval_dataset: GivenRows | Mapping[str, GivenRows] | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LambdaLR | None] = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Callable[..., object]] | None = None,
        rollout_func: Callable[..., object] | None = None,
        environment_factory: EnvironmentFactory | None = None,
        *,
        policy_loss_func: settings.PolicyLossFunc | None = None,
        advantage_func: AdvantageFunc | None = None,
        compute_metrics: ComputeMetrics | None = None,
    ) -> None:
        check_upstream()
        checks.check_overrides(type(self))
        model = str(model) if isinstance(model, Path) else model
        args = checks.config_for(model, args)
        agent = load_agent(tools, environment_factory, args)
        checks.check_arguments(args, model, peft_config, agent, rollout_func, compute_metrics)
        checks.settle_best_metric(args, eval_dataset)
        self._plugins = plugins = Plugins(
            objective=settings.objective(args, policy_loss_func),
            advantages=AdvantageRule(args.scale_rewards, args.multi_objective_aggregation, advantage_func),
            rewards=load_rewards(reward_funcs, reward_processing_classes, args, agent.reward_funcs if agent else ()),
            agent=agent,
            rollout_func=None if rollout_func is None else bound_to(self, rollout_func),
        )
        self.evaluator = Evaluator(args, plugins.rewards)
        if train_dataset is None and agent:
            train_dataset = agent.default_rows(args)
        self._reader, images = checks.checked_reader(
            model, processing_class, train_dataset, eval_dataset, plugins, args
        )
        processor = processing_class if isinstance(processing_class, ProcessorMixin) else None

        self.profiler = Profiler()
        self._ranks = ranks_of(args)
        self._output = OutputFolder(args, self._ranks)
        self._stopper = Stopper(self._ranks, args.device)
        with RunLog.early_warnings() as warnings:
            trl_fields.announce(args, has_tools=agent is not None)
            check_before_loading(model, args, peft_config, quantization_config, trains=train_dataset is not None)
            set_seed(args.seed)
            loaded = load_model(model, args, peft_config, quantization_config)
            with hooks.constructing(loaded.model, args):
                super().__init__(
                    loaded.model,
                    args,
                    train_dataset=train_dataset,
                    eval_dataset=eval_dataset,
                    processing_class=self._reader.images.processor if images else self._reader.tokenizer,
                    callbacks=callbacks,
                    optimizers=optimizers,
                )
            self._build(loaded.origin, images)
        self.compute_metrics = compute_metrics
        self._identity = loaded.identity
        self._writer = ModelWriter(loaded, processor, processor_files(model, args), self._output.path)
        self._hub = Hub(self, self._writer, self._output)
        self.observers = Observers(args, plugins.rewards, self.profiler, warnings)
        self.observers.attach(self)

    def train(self, resume_from_checkpoint: Resume = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` is a folder, True for the newest whole one, or "auto" for that if any."""
        with (
            self.observers.runlog.recording(),
            self._ranks.together(),
            self._output.locked(),
            self.closing_environments(),
        ):
            run = self.prepare_run(resume_from_checkpoint)
            if self._ranks.is_main:
                run.announce()
            self._output.start_run(run.checkpoint)
            self.observers.start_run()
            with (
                blaming_last(self._plugins.rewards, self._ranks, self._weights, self.args.reward_timeout),
                self._saving_on_failure(),
                hooks.on_train_begin(self, self._catch_up),
                self._hooks.training(self.args),
                self.profiler.activate(),
                self.algorithm.updater.planner.capped(),
            ):
                return super().train(str(run.checkpoint) if run.checkpoint else None, *args, **kwargs)

    @contextmanager
    def closing_environments(self) -> Iterator[None]:
        """`train` and `evaluate` do this themselves. A later rollout makes new environments."""
        try:
            yield
        finally:
            if self._plugins.agent:
                self._plugins.agent.close()

    def prepare_run(self, resume_from_checkpoint: Resume = None) -> Run:
        """The checks and the set-up with which `train` begins. It writes nothing, and loads no weights."""
        args = self.args
        data = checks.training_data(self.train_dataset, self._reader, self._plugins, args)
        recipe = recipe_of(args, self.model, self._plugins.names(), self.train_dataset)
        self._run = Run(data=data, recipe=recipe, identity=self._identity)
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        if checkpoint := find_checkpoint(resume, args):
            self._run.resume(checkpoint, self.model, self.algorithm.updater)
        self._output.check_free(checkpoint)
        if not isinstance(self.optimizer, AcceleratedOptimizer):  # as it is after an earlier run
            optimizer = self.optimizer or self.create_optimizer()
            check_optimizer(optimizer, self.model)
            self.optimizer = keep_master_weights(optimizer, compact=True) if args.master_weights else optimizer
        return self._run

    def get_train_dataloader(self) -> DataLoader[Any]:
        return hooks.empty_batches(checks.training_schedule(self.train_dataset, self.args).batches_per_epoch)

    def training_step(self, model: torch.nn.Module, inputs: object, num_items_in_batch: object = None) -> torch.Tensor:
        """Wait for the last batch of an optimizer step, then do the whole step's work."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        hooks.set_mode(self.optimizer, "train")
        self._trl.check_unchanged()
        with self._stopper.stoppable(is_step=True):
            report = self.algorithm.step(self._run.data, self._run.progress, self.state, self.accelerator.backward)
            self._run.progress = report.progress
        self._paths.check_graphs(self.algorithm.sampler.engine)
        finite = self._gradients.check(self.state.global_step + 1, self.accelerator.scaler)
        if getattr(self.training_step, "__func__", None) is not GRPOTrainer.training_step:
            self._gradients.forget_norm()  # An override may go on to change the gradient.
        self.observers.add_step(report, self.state, self.optimizer, skipped=not finite, zero=self._gradients.all_zero)
        return torch.tensor(report.loss, device=self.args.device)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        if eval_dataset is None:
            eval_dataset = self.eval_dataset
        elif isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        rows = checks.evaluation_rows(eval_dataset, self._plugins, self.args)
        return evaluation_batches(rows, self._reader, self.args)

    def evaluation_loop(
        self, dataloader: DataLoader[Any], *args: object, metric_key_prefix: str = "eval", **kwargs: object
    ) -> EvalLoopOutput:
        hooks.set_mode(self.optimizer, "eval")
        self.callback_handler.eval_dataloader = dataloader
        journal, reports = self.observers.journal, []
        closing = nullcontext() if self.is_in_train else self.closing_environments()
        with closing, self._ranks.together(), self._stopper.stoppable(is_step=False):
            with journal.timings_apart(), self._span("evaluate"):
                for prompts in dataloader:
                    reports.append(self.algorithm.evaluate(prompts, self.state))
                    self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            found = self.evaluator.metrics(reports, self.compute_metrics)
        groups = [scored for report in reports for scored in report.groups]
        journal.add_evaluation(groups, metric_key_prefix, self.state)
        metrics = self.evaluator.named(found, metric_key_prefix)
        return EvalLoopOutput(None, None, metrics, num_samples=len(groups))  # type: ignore[arg-type]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self.observers.journal.take(self.state))
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that `from_pretrained` loads. Under FSDP, call it on every rank."""
        folder = Path(output_dir or self._output.path)
        is_checkpoint = self._output.is_new_checkpoint(folder)
        self._write_model(folder, is_checkpoint)
        if self._ranks.is_main:
            self._hub.card.refresh(self, self._output.path if is_checkpoint else folder)
        if not self.is_in_train:
            self._output.unlock_if_filled()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(  # type: ignore[override]
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | Sequence[str] | None = None
    ) -> None:
        """Write README.md in `output_dir`. A file of your own with that name is moved to a folder beside it."""
        self._hub.card = self._hub.card.updated(model_name=model_name, dataset_name=dataset_name, tags=tags)
        if self._ranks.is_main:
            self._hub.card.write(self, self._output.path)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model, and upload it with its card. `card` takes the arguments of `create_model_card`."""
        self._hub.open(token, private, card)
        self.save_model(_internal_call=True)
        if not self._ranks.is_main:
            return None
        return self._hub.push_model(blocking=blocking, commit_message=commit_message, token=token, revision=revision)

    def predict(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("GRPO has no labels to predict. Use evaluate, with log_completions to see samples.")

    def _build(self, origin: Origin, images: Images | None) -> None:
        model, args = self.model, self.args
        hooks.adapt_accelerator(self.accelerator, args, self._ranks)
        self._paths = paths = FastPaths(model, args, origin, images)
        builder = Builder(
            model=model,
            args=args,
            reader=self._reader,
            plugins=self._plugins,
            paths=paths,
            span=self._span,
            stop_if_asked=self._stopper.stop_if_asked,
        )
        with self._ranks.together():
            self.algorithm = builder.build(self.optimizer, trains=self.train_dataset is not None)
        self.fast_paths: Mapping[str, str | None] = MappingProxyType(paths.reasons)
        if self._ranks.index:  # The user's rewards and rollouts may draw from the global generators.
            set_seed(derive_seed(args.seed, 0, self._ranks.index) % 2**32)
        self._trl = TrlValues(model, args, self._plugins, self.algorithm)
        self._gradients = FiniteGradients(model)
        self._hooks = hooks.Hooks(self._span, self.algorithm.updater, self._stopper)
        self.callback_handler.callbacks.insert(0, self._hooks)

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        runs_users_code = name in ("scoring", "tools", "reset")
        with self._stopper.stop_point(anywhere=runs_users_code), profiling_context(self, name):
            yield


add_trl_attributes(GRPOTrainer)
