"""`grpokit eval`: pass@k and rewards of a model or an adapter on held-out rows."""

import json
import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from grpokit.cli.adapters import lora_config, quantization_config
from grpokit.cli.flags import read_flags
from grpokit.cli.job import Job
from grpokit.cli.printing import devices, say, warn
from grpokit.cli.processes import ran_in_processes
from grpokit.cli.setup import UNRECORDED, make_config, warn_of_plain_text
from grpokit.cli.task import Task, load_task
from grpokit.config import GRPOConfig, settings
from grpokit.data.images.messages import without_images
from grpokit.errors import UsageError, as_usage_errors
from grpokit.metrics.evaluation import EvalSamples
from grpokit.metrics.pass_rule import question
from grpokit.model.places import is_adapter
from grpokit.reporting.console import one_line
from grpokit.trainer import GRPOTrainer

_OF_TRAINING = """
    num_generations per_device_train_batch_size gradient_accumulation_steps generation_batch_size steps_per_generation
    eval_strategy load_best_model_at_end metric_for_best_model greater_is_better save_strategy lr_scheduler_type
    lr_scheduler_kwargs optim_args beta sync_ref_model""".split()  # noqa: SIM905
_LEAN = {"optim": "sgd", "master_weights": False}  # No optimizer state may count against the memory.
_SHOWN = 3


def evaluate(argv: Sequence[str]) -> None:
    with as_usage_errors():
        job, values = read_flags(argv, "eval")
    if ran_in_processes(job, values, ["eval", *argv]):
        return
    kept: list[EvalSamples] = []

    def keep(samples: EvalSamples) -> dict[str, float]:
        kept.append(samples)
        return {}

    with tempfile.TemporaryDirectory() as scratch:
        with as_usage_errors():
            results = _results_file(values.pop("results", None))
            if values.get("resume_from_checkpoint"):
                warn("--resume_from_checkpoint is not read. Name a checkpoint's folder with --model_name_or_path.")
            _warn_if_untrained(job, values.get("output_dir"))
            args = make_config(job, _for_evaluation(values) | {"output_dir": scratch})
            task, trainer = _trainer(job, args)
        warn_of_plain_text(task, trainer)
        trainer.compute_metrics = keep
        trainer.log = lambda *_, **__: None  # type: ignore[method-assign]
        say(f"Evaluating {job.model_name_or_path} on {task}, on {devices(args)}.")
        metrics = trainer.evaluate()
    say(_examples(kept[0]) + _table(metrics, trainer, len(kept[0].inputs)))
    if results and args.process_index == 0:
        found = {"model": job.model_name_or_path, "data": task.name, "metrics": metrics, "groups": _groups(kept[0])}
        results.write_text(json.dumps(found, indent=1, default=str))
        say(f"\nThe metrics and completions are in {results}")


def _for_evaluation(values: Mapping[str, object]) -> dict[str, object]:
    group_size = values.get("num_generations", GRPOConfig.num_generations)
    kept = {name: value for name, value in values.items() if name not in _OF_TRAINING}
    kept.setdefault("per_device_eval_batch_size", 256 if torch.cuda.is_available() else 64)
    kept.setdefault("num_generations_eval", group_size)
    return kept | UNRECORDED | _LEAN


def _results_file(name: str | None) -> Path | None:
    if name is None:
        return None
    path = Path(name).expanduser()
    if path.exists():
        raise UsageError(f"--results {path} exists. Choose another name.")
    if not path.parent.is_dir():
        raise UsageError(f"--results {path} has no folder. Choose another name.")
    return path


def _warn_if_untrained(job: Job, output_dir: str | None) -> None:
    if not output_dir:
        return
    model = Path(job.model_name_or_path).resolve()
    if Path(output_dir).resolve() not in (model, model.parent):
        warn(f"--output_dir is not read. To evaluate the model in it, add --model_name_or_path {output_dir}.")


def _trainer(job: Job, args: GRPOConfig) -> tuple[Task, GRPOTrainer]:
    quantization = quantization_config(job, args)
    task = load_task(job, args, evaluating=True)
    adapter = None
    if quantization and not is_adapter(job.model_name_or_path, args):
        adapter = lora_config(job)  # A new adapter changes nothing, and a trainer wants one on quantized weights.
    trainer = GRPOTrainer(
        job.model_name_or_path,
        task.rewards,
        args,
        eval_dataset=task.rows,
        quantization_config=quantization,
        peft_config=adapter,
        **task.agent,
    )
    return task, trainer


def _examples(samples: EvalSamples) -> str:
    rows = zip(samples.inputs[:_SHOWN], samples.predictions, samples.rewards, strict=False)
    return "".join(
        f"\n{one_line(prompt)}\n  reward {rewards[0]:.3g}: {one_line(texts[0])}" for prompt, texts, rewards in rows
    )


def _table(metrics: Mapping[str, float], trainer: GRPOTrainer, prompts: int) -> str:
    size = settings.eval_group_size(trainer.args)
    lines = []
    for name, value in metrics.items():
        if re.fullmatch(r"eval_(pass|maj)@\d+", name):
            low = metrics[f"{name}/ci_low"]
            high = metrics[f"{name}/ci_high"]
            lines.append(f"{name:<14}{value:7.1%}   95% interval {low:.1%} to {high:.1%}")
    if left_out := prompts - int(metrics["eval_scored_prompts"]):
        cause = "their reward was None. Check their answers."
        if lost := metrics["eval_frac_left_out"]:
            cause = f"a reward or an environment failed on {lost:.1%} of the completions, or their reward was None."
        lines.append(f"{left_out} of {prompts} prompts are left out: {cause}")
    others = r"eval_(reward|rewards/.*/mean|completions/(mean_length|clipped_ratio))"
    names = [name for name in metrics if re.fullmatch(others, name)]
    lines += ["", *(f"{name:<{max(map(len, names))}}  {metrics[name]:.4g}" for name in names)]
    rule = trainer.evaluator.rule
    if rule and "eval_pass@1" in metrics:
        heading = f"Of {size} completions a prompt, one passes when {rule.name} reaches {rule.threshold:g}."
    elif metrics["eval_scored_prompts"]:
        heading = f"There is no pass@k. {question(trainer.algorithm.scorer.names, prefix='--')}"
    else:
        heading = "There is no pass@k."
    return "\n".join(["", "", heading, *lines])


def _groups(samples: EvalSamples) -> list[dict[str, object]]:
    rows = zip(samples.inputs, samples.predictions, samples.rewards.tolist(), strict=True)
    return [
        {
            "prompt": without_images(prompt),
            "completions": texts,
            "rewards": [None if math.isnan(one) else one for one in rewards],
        }
        for prompt, texts, rewards in rows
    ]
