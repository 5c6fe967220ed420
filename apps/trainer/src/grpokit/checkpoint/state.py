"""grpokit's own file in a checkpoint: what a resumed run needs, and what it must have in common with the first."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from grpokit.checkpoint.folders import FORMAT
from grpokit.checkpoint.images import save_images, with_images
from grpokit.checkpoint.recipe import Recipe
from grpokit.checkpoint.routes import save_routes, with_routes
from grpokit.data.schedule import Schedule
from grpokit.model.identity import Identity
from grpokit.records import Progress, Rollout, Row
from grpokit_generation import Completion

FILE_NAME = "grpokit_state.json"
_GEOMETRY = ("processes", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation")


@dataclass(frozen=True, slots=True)
class RunState:
    progress: Progress
    recipe: Recipe
    reference: int | None  # the checksum of the KL reference, if there is one
    identity: Identity | None  # of the initial model; grpokit 0.1.0 did not store it


def save_state(folder: Path, schedule: Schedule, state: RunState) -> None:
    rollout: dict[str, Any] | None = None
    if kept := state.progress.kept:
        rollout = {"epoch": kept.epoch, "index": kept.index, "rows": [_to_json(row) for row in kept.rows]}
        rollout["routes"] = save_routes(folder, kept.rows)
        rollout["images"] = save_images(folder, kept.rows)
    stored = {
        "format": FORMAT,
        "schedule": _as_settings(schedule),
        "reference": state.reference,
        "rollout": rollout,
        "ahead": state.progress.ahead,
        "recipe": state.recipe,
        "model": state.identity and asdict(state.identity),
    }
    (folder / FILE_NAME).write_text(json.dumps(stored))


def load_state(folder: Path, schedule: Schedule) -> RunState | None:
    """Raises unless the run had this schedule. A checkpoint of TRL's has no such file."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_text())
        if (version := stored["format"]) == FORMAT:
            state = _state_from_json(stored)
            changes = _changes({"processes": 1, **stored["schedule"]}, _as_settings(schedule))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Resume from an earlier checkpoint.") from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, and this grpokit reads format {FORMAT}. Upgrade grpokit.")
    if changes:
        raise ValueError(
            f"{folder} cannot be resumed, because its steps would cover other prompts: {'; '.join(changes)}. "
            "Restore that, or start a new run with the checkpoint as its model."
        )
    if not (kept := state.progress.kept):
        return state
    if stored["rollout"].get("routes"):
        kept = replace(kept, rows=with_routes(folder, kept.rows))
    if stored["rollout"].get("images"):
        kept = replace(kept, rows=with_images(folder, kept.rows))
    return replace(state, progress=replace(state.progress, kept=kept))


def _state_from_json(stored: dict[str, Any]) -> RunState:
    kept = None
    if rollout := stored["rollout"]:
        kept = Rollout(rollout["epoch"], rollout["index"], [_from_json(row) for row in rollout["rows"]])
    identity = Identity(**stored["model"]) if stored.get("model") else None
    return RunState(Progress(kept, int(stored.get("ahead", 0))), dict(stored["recipe"]), stored["reference"], identity)


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The batch may be spread in another way over processes and accumulation, if each step keeps its rows."""
    names = [name for name in now if name not in _GEOMETRY or _steps(saved) != _steps(now)]
    return [f"{name} was {saved[name]} and is {now[name]}" for name in names if saved[name] != now[name]]


def _steps(settings: dict[str, Any]) -> tuple[int, ...]:
    processes, batch, accumulation, generation = (settings[name] for name in _GEOMETRY)
    batch *= processes
    rows = (settings["dataset_rows"] or 0) * settings["num_generations"]
    # Where an epoch ends in a short batch, each pass over its last rollout starts a new one.
    return batch * accumulation, batch * generation, batch if rows % batch and settings["num_iterations"] > 1 else 0


def _as_settings(schedule: Schedule) -> dict[str, int | None]:
    return {
        "dataset_rows": None if schedule.streamed else schedule.prompts,
        "num_generations": schedule.group_size,
        "processes": schedule.processes,
        "per_device_train_batch_size": schedule.rows_per_batch // schedule.processes,
        "gradient_accumulation_steps": schedule.batches_per_step,
        "steps_per_generation": schedule.batches_per_rollout,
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
