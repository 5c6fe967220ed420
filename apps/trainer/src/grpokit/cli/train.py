"""`grpokit train`: check everything, then train, save and report."""

from collections.abc import Sequence
from pathlib import Path

from grpokit.cli.errors import as_usage_errors
from grpokit.cli.flags import read_flags
from grpokit.cli.held_out import report_accuracy
from grpokit.cli.output import starting_point, with_output_dir
from grpokit.cli.processes import ran_in_processes
from grpokit.cli.setup import devices, make_config, say, task_and_trainer


def train(argv: Sequence[str]) -> None:
    with as_usage_errors():
        job, values = read_flags(argv)
    if ran_in_processes(job, values, ["train", *argv]):
        return
    with as_usage_errors():
        args = make_config(job, with_output_dir(values))
        checkpoint = starting_point(args)
        task, trainer = task_and_trainer(job, args)
        trainer._get_ready(checkpoint)

    say(f"Training {job.model_name_or_path} on {task}, on {devices(args)}.")
    before = report_accuracy(trainer, task.held_out, "before") if job.is_demo and task.held_out else None
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.save_state()
    if before is not None and task.held_out:
        after = report_accuracy(trainer, task.held_out, "after")
        say(f"\nHeld-out accuracy: {before:.1%} -> {after:.1%} ({100 * (after - before):+.1f} points)")

    folder = Path(args.output_dir or ".")
    if args.process_index == 0:
        trainer.profiler.export_trace(folder / "trace.json")
    say(f"\nWhere the time went (trace.json opens in Perfetto):\n{trainer.profiler.summary()}")
    say(f"\nThe trained {'adapter' if job.use_peft else 'model'} is in {folder}")
    if trainer._runlog.report_path.is_file():
        say(f"Its curves and completions are in {trainer._runlog.report_path}")
    if args.push_to_hub:
        from_hub = job.datasets is None and job.dataset_name and not Path(job.dataset_name).expanduser().exists()
        trainer.push_to_hub(dataset_name=job.dataset_name if from_hub else None)
