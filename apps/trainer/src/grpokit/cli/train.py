"""`grpokit train`: check everything, then train, save and report."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from peft import PeftModel

from grpokit.checkpoint.placing import set_aside
from grpokit.cli.flags import read_flags
from grpokit.cli.held_out import report_accuracy
from grpokit.cli.job import Job
from grpokit.cli.output import claimed, starting_point, with_output_dir
from grpokit.cli.printing import devices, say
from grpokit.cli.processes import ran_in_processes
from grpokit.cli.setup import make_config, task_and_trainer
from grpokit.errors import as_usage_errors
from grpokit.trainer import GRPOTrainer


def train(argv: Sequence[str]) -> None:
    with as_usage_errors():
        job, values = read_flags(argv)
    if ran_in_processes(job, values, ["train", *argv]):
        return
    with ExitStack() as until_saved:
        with as_usage_errors():
            args = make_config(job, with_output_dir(values))
            until_saved.enter_context(claimed(args))
            checkpoint = starting_point(args)
            task, trainer = task_and_trainer(job, args)
            trainer.prepare_run(checkpoint)

        say(f"Training {job.model_name_or_path} on {task}, on {devices(args)}.")
        held_out = task.held_out if job.is_demo else None
        before = report_accuracy(trainer, held_out, "before") if held_out else 0.0
        trainer.train(resume_from_checkpoint=checkpoint)
        _save(trainer, job)
    if held_out:
        after = report_accuracy(trainer, held_out, "after")
        say(f"\nHeld-out accuracy: {before:.1%} -> {after:.1%} ({100 * (after - before):+.1f} points)")
    _sum_up(trainer, Path(args.output_dir or "."))


def _save(trainer: GRPOTrainer, job: Job) -> None:
    trainer.save_model(_internal_call=True)  # so that it does not upload before the state is saved
    trainer.save_state()
    if trainer.args.push_to_hub:
        from_hub = job.datasets is None and job.dataset_name and not Path(job.dataset_name).expanduser().exists()
        trainer.push_to_hub(dataset_name=job.dataset_name if from_hub else None)


def _sum_up(trainer: GRPOTrainer, folder: Path) -> None:
    trace = folder / "trace.json"
    report = trainer.observers.runlog.report_path
    if trainer.args.process_index == 0:
        if trace.exists() and b'"traceEvents"' not in trace.read_bytes():
            set_aside(folder, [trace])
        trainer.profiler.export_trace(trace)
    say(f"\nWhere the time went (trace.json opens in Perfetto):\n{trainer.profiler.summary()}")
    kind = "adapter" if isinstance(trainer.model, PeftModel) else "model"
    say(f"\nThe trained {kind} is in {folder}")
    if report.is_file():
        say(f"Its curves and completions are in {report}")
