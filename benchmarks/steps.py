"""Seconds per optimizer step for grpokit, TRL and Unsloth, beside the floor of the completions that each sampled.

Each contender gets a fresh process, so that none inherits another's patches, caches or memory. The processes import
their libraries together and then measure one at a time, from outside, with the device synchronised. Warm-up is the time
from the trainer's construction to the first timed step. The update is all of a step but its rollout.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import mean

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.floor import Card, add_card_arguments, against_floor, card_for, rollout_floor, update_floor
from benchmarks.jobs import Job, Timings
from benchmarks.model_sizes import sizes_of
from benchmarks.step_worker import READY_MARK
from benchmarks.workloads import STEPS, StepWorkload, add_shape_arguments, positive, reshaped

# fp32 master weights and moments take 12 bytes a weight. TRL's bf16 moments take 4.
MASTER_STATE_BYTES = 8
NOTICES = ("Memory plan", " off", "slower", "out of memory", "fused step", "[Unsloth]")


@dataclass(frozen=True)
class Result:
    """Means over the timed steps, in seconds."""

    seconds: float
    rollout: float
    rollout_floor: float
    update_floor: float
    card: Card
    timings: Timings


class Worker:
    """A process that imports a library, then waits for its job."""

    def __init__(self, contender: Contender, scratch: Path, options: argparse.Namespace) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        python, environment = sys.executable, os.environ | contender.environment
        if contender.library == "unsloth":
            python = options.unsloth_python
            paths = [options.unsloth_site, os.environ.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            environment["UNSLOTH_COMPILE_LOCATION"] = str(self.folder / "unsloth_compiled_cache")
            environment["UNSLOTH_DISABLE_STATISTICS"] = environment["HF_HUB_OFFLINE"] = "1"
        command = [python, "-m", "benchmarks.step_worker", contender.library, str(self.folder)]
        with (self.folder / "errors").open("w") as errors:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment
            )

    def wait_until_ready(self) -> None:
        next((line for line in self.process.stdout or () if line.startswith(READY_MARK)), None)

    def run(self, job: Job, timeout: float | None) -> tuple[Timings | None, str]:
        """The timings, unless the job failed, and what the process printed."""
        (self.folder / "job").write_bytes(pickle.dumps(job))
        ending = ""
        try:
            output, _ = self.process.communicate("start\n", timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            output, ending = "", f"\nStopped after --timeout {timeout:g} s."
        log = output + (self.folder / "errors").read_text() + ending
        if not (self.folder / "timings").exists():
            return None, log
        return pickle.loads((self.folder / "timings").read_bytes()), log


def job_for(name: str, workload: StepWorkload, earlier: dict[str, Result], options: argparse.Namespace) -> Job:
    contender = CONTENDERS[name]
    library, settings = contender.library, dict(contender.settings)
    if workload.prompt_tokens >= 2048 and settings.get("gradient_checkpointing") is False:
        settings["per_device_train_batch_size"] = 4  # 16 such rows need checkpointing to fit 80 GB.
    if contender.capped:
        settings["max_memory_gib"] = options.cap or cap_from(earlier["trl"].timings)
    settings |= options.settings if library == "grpokit" else options.rival_settings
    steps = {"grpokit": options.steps, "trl": options.trl_steps, "unsloth": options.unsloth_steps}[library]
    return Job(
        library=library,
        workload=replace(workload, prompts=workload.prompts * contender.scale),
        steps=max(1, steps // contender.scale),
        warm_ups=options.unsloth_warm_ups if library == "unsloth" else 1,
        short_warm_up=options.short_warm_up and library == "grpokit",
        settings=settings,
        lora=contender.lora,
        card_gib=options.card_gib,
        **dict.fromkeys(contender.switches, True),
    )


def cap_from(trl: Timings) -> float:
    if trl.peak_gib is None:
        raise SystemExit("A capped contender takes its cap from trl's peak on a GPU. Give --cap.")
    return trl.peak_gib + trl.parameters * MASTER_STATE_BYTES / 2**30


def summarise(job: Job, timings: Timings, options: argparse.Namespace) -> Result:
    sizes, card = sizes_of(job.workload.model, job.workload.layers), card_for(timings.device, options)
    return Result(
        seconds=mean(timings.steps),
        rollout=mean(timings.rollouts),
        rollout_floor=mean(rollout_floor(sizes, batch, card) for batch in timings.batches),
        update_floor=mean(update_floor(sizes, batch, card, job.lora) for batch in timings.batches),
        card=card,
        timings=timings,
    )


def show(label: str, result: Result, log: str) -> None:
    timings, card = result.timings, result.card
    memory = "" if timings.peak_gib is None else f", peak {timings.peak_gib:.1f} GiB"
    print(f"{label}: {against_floor(result.seconds, result.rollout_floor + result.update_floor, card)}{memory}")
    print(f"    rollout {against_floor(result.rollout, result.rollout_floor, card)}")
    print(f"    update  {against_floor(result.seconds - result.rollout, result.update_floor, card)}")
    pairs = zip(timings.steps, timings.rollouts, strict=True)
    each = " ".join(f"{rollout:.2f}+{step - rollout:.2f}" for step, rollout in pairs)
    print(f"    each step {each}, warm-up {timings.warm_up:.0f} s, {timings.device}")
    lengths = [sum(runs) for batch in timings.batches for runs in batch.rows]
    print(f"    {len(timings.batches[0].rows)} rows a step, of {mean(lengths):.0f} tokens and at most {max(lengths)}")
    if timings.logged:
        print("    " + ", ".join(f"{key.rpartition('.')[2]} {value:.3g}" for key, value in timings.logged.items()))
    notices = dict.fromkeys(line for line in log.splitlines() if any(notice in line for notice in NOTICES))
    for line in (*timings.notes, *notices):
        print(f"    {line[:300]}")


def compare(workload: str, results: dict[str, Result]) -> None:
    seconds = {name: result.seconds for name, result in results.items()}
    for name in (name for name in results if CONTENDERS[name].library == "grpokit"):
        ours = CONTENDERS[name]
        if ours.baseline:
            if ours.baseline in results:
                print(f"{workload}, {name}: {seconds[name] / seconds[ours.baseline]:.2f}x the time of {ours.baseline}")
            continue
        for rival in ("trl", "unsloth"):
            alike = [peer for peer in results if CONTENDERS[peer].trains_as(ours)]
            if peers := [peer for peer in alike if CONTENDERS[peer].library == rival]:
                best = min(peers, key=seconds.__getitem__)
                speed = seconds[best] / seconds[name]
                print(f"{workload}, {name}: {speed:.1f}x the speed of {best}, the fastest setting of {rival} here")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=STEPS)
    usual = ["grpokit", "trl", "trl-tuned", "trl-liger"]
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=usual)
    parser.add_argument("--steps", type=positive, default=5, help="timed steps for grpokit")
    parser.add_argument("--trl-steps", type=positive, default=2, help="timed steps for TRL")
    parser.add_argument("--short-warm-up", action="store_true", help="grpokit's first completions stop early")
    parser.add_argument("--cap", type=float, help="GiB for the capped contenders, in place of measuring trl's peak")
    parser.add_argument("--card-gib", type=float, help="a hard cap on the GPU's memory, for every contender")
    parser.add_argument("--settings", type=json.loads, default={}, help="more GRPOConfig fields for grpokit, as JSON")
    parser.add_argument("--rival-settings", type=json.loads, default={}, help="the same for TRL and Unsloth")
    parser.add_argument("--timeout", type=float, help="seconds after which a contender is stopped")
    parser.add_argument("--output", type=Path, help="write the results as JSON")
    parser.add_argument("--logs", type=Path, help="write all that the contenders print")
    unsloth = parser.add_argument_group("Unsloth, which needs another TRL than grpokit's tests")
    unsloth.add_argument("--unsloth-site", help="a folder of packages, which come before the installed ones")
    unsloth.add_argument("--unsloth-python", default=sys.executable, help="or an interpreter that has them")
    unsloth.add_argument("--unsloth-steps", type=positive, default=2, help="timed steps")
    unsloth.add_argument("--unsloth-warm-ups", type=positive, default=2, help="it compiles again for new lengths")
    add_shape_arguments(parser)
    add_card_arguments(parser)
    options = parser.parse_args()
    options.only = list(dict.fromkeys(options.only))
    check(parser, options)
    return options


def check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    rivals = [name for name in options.only if CONTENDERS[name].library != "grpokit"]
    for name in options.workloads:
        if STEPS[name].tools and rivals:
            parser.error(f"{name} has tools, which are scripted for grpokit alone. Leave {rivals} out of --only.")
    for place, name in enumerate(options.only):
        if CONTENDERS[name].capped and not options.cap and "trl" not in options.only[:place]:
            parser.error(f"{name} takes its cap from trl's peak on a GPU. List trl before it, or give --cap.")
    card_for("", options)


def run_all(options: argparse.Namespace, scratch: Path) -> bool:
    """Whether every contender finished."""
    workloads = {name: reshaped(STEPS[name], options) for name in options.workloads}
    workers = {(load, name): Worker(CONTENDERS[name], scratch, options) for load in workloads for name in options.only}
    for worker in workers.values():
        worker.wait_until_ready()
    results: dict[str, dict[str, Result]] = {load: {} for load in workloads}
    logs = ""
    for load, measured in results.items():
        print(f"{load}: {workloads[load]}")
        for name in options.only:
            if CONTENDERS[name].capped and not options.cap and "trl" not in measured:
                print(f"{load}, {name} has no cap, since trl failed.")
                continue
            job = replace(job_for(name, workloads[load], measured, options), model_folder=scratch / load)
            timings, log = workers[load, name].run(job, options.timeout)
            logs += f"==== {load}, {name}\n{log}\n"
            if options.logs:
                options.logs.write_text(logs)
            if timings is None:
                print(f"{load}, {name} failed:\n{log[-2500:]}")
                continue
            measured[name] = summarise(job, timings, options)
            show(f"{load}, {name}", measured[name], log)
            if options.output:
                options.output.write_text(json.dumps(results, default=asdict))
        compare(load, measured)
    return sum(map(len, results.values())) == len(workers)


def main() -> None:
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        finished = run_all(options, Path(scratch))
    sys.exit(not finished)


if __name__ == "__main__":
    main()
