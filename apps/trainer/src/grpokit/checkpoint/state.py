"""grpokit's own file in a checkpoint: what a resumed run needs, and what it must have in common with the first."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpokit.checkpoint.folders import FORMAT
from grpokit.data.schedule import Schedule
from grpokit.records import Row
from grpokit_generation import Completion

FILE_NAME = "grpokit_state.json"
_GEOMETRY = ("processes", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation")


@dataclass(frozen=True, slots=True)
class KeptRollout:
    epoch: int
    index: int  # counted within the epoch
    rows: Sequence[Row]


@dataclass(frozen=True, slots=True)
class Progress:
    """What one step hands to the next."""

    kept: KeptRollout | None = None  # the rollout that later steps still train on
    ahead: int = 0  # prompts that dynamic sampling has taken beyond the schedule


def save_state(
    folder: Path, schedule: Schedule, recipe: dict[str, Any], reference: int | None, progress: Progress
) -> None:
    """`reference` is the checksum of the KL reference, if there is one."""
    kept = progress.kept
    rollout = kept and {"epoch": kept.epoch, "index": kept.index, "rows": [_to_json(row) for row in kept.rows]}
    state = {"format": FORMAT, "schedule": _as_settings(schedule), "reference": reference, "rollout": rollout}
    (folder / FILE_NAME).write_text(json.dumps(state | {"ahead": progress.ahead, "recipe": recipe}))


def load_state(folder: Path, schedule: Schedule, reference: int | None) -> tuple[Progress, dict[str, Any]]:
    """The progress and the recipe, if this run can continue the saved one. A checkpoint of TRL's has neither."""
    path = folder / FILE_NAME
    if not path.exists():
        return Progress(), {}
    try:
        state = json.loads(path.read_text())
        if (version := state["format"]) == FORMAT:
            rollout, saved_reference, recipe = state["rollout"], state["reference"], dict(state["recipe"])
            kept = rollout and KeptRollout(rollout["epoch"], rollout["index"], [*map(_from_json, rollout["rows"])])
            progress = Progress(kept, int(state.get("ahead", 0)))
            changes = _changes({"processes": 1, **state["schedule"]}, _as_settings(schedule))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Resume from an earlier checkpoint.") from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, and this grpokit reads format {FORMAT}. Upgrade grpokit.")
    if changes:
        raise ValueError(
            f"{folder} cannot be resumed, because its steps would cover other prompts: {'; '.join(changes)}. "
            "Restore that, or start a new run with the checkpoint as its model."
        )
    if None not in (reference, saved_reference) and reference != saved_reference:
        raise ValueError(
            f"{folder} was trained against another KL reference, which is the model that a trainer is built with. "
            "Build it with the run's initial model, in the same dtype."
        )
    return progress, recipe


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The batch may be spread in another way over processes and accumulation, if each step keeps its rows."""
    names = [name for name in now if name not in _GEOMETRY or _steps(saved) != _steps(now)]
    return [f"{name} was {saved[name]} and is {now[name]}" for name in names if saved[name] != now[name]]


def _steps(settings: dict[str, Any]) -> tuple[int, ...]:
    processes, batch, accumulation, generation = (settings[name] for name in _GEOMETRY)
    slot, rows = processes * batch, (settings["dataset_rows"] or 0) * settings["num_generations"]
    # Where an epoch ends in a short slot, each pass over its last rollout starts a new one.
    return slot * accumulation, slot * generation, slot if rows % slot and settings["num_iterations"] > 1 else 0


def _as_settings(schedule: Schedule) -> dict[str, int | None]:
    return {
        "dataset_rows": None if schedule.streamed else schedule.prompts,
        "num_generations": schedule.group_size,
        "processes": schedule.processes,
        "per_device_train_batch_size": schedule.rows_per_slot // schedule.processes,
        "gradient_accumulation_steps": schedule.slots_per_step,
        "steps_per_generation": schedule.slots_per_rollout,
        "num_iterations": schedule.iterations,
        "seed": schedule.seed,
        "data_seed": schedule.data_seed,
        "shuffle_dataset": schedule.shuffle,
    }


def _to_json(row: Row) -> dict[str, Any]:
    return {
        "prompt_ids": row.prompt_ids,
        "completion_ids": row.completion.token_ids,
        "sampler_logprobs": [value if math.isfinite(value) else None for value in row.completion.sampler_logprobs],
        "finished": row.completion.finished,
        "advantage": row.advantage,
        "mask": row.mask,
        "old_logprobs": row.old_logprobs,
        "ref_logprobs": row.ref_logprobs,
    }


def _from_json(row: dict[str, Any]) -> Row:
    sampled = tuple(math.nan if value is None else value for value in row["sampler_logprobs"])
    completion = Completion(tuple(row["completion_ids"]), sampled, row["finished"])
    optional = {name: tuple(row[name]) for name in ("mask", "old_logprobs", "ref_logprobs") if row[name] is not None}
    return Row(tuple(row["prompt_ids"]), completion, row["advantage"], **optional)
