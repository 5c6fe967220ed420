"""grpokit's own file in a checkpoint: the format version, and the rollout that later steps still train on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpokit.records import Row
from grpokit_generation import Completion

FORMAT = 1
FILE_NAME = "grpokit_state.json"


@dataclass(frozen=True, slots=True)
class KeptRollout:
    epoch: int
    index: int  # counted within the epoch
    rows: Sequence[Row]


def save_state(folder: Path, kept: KeptRollout | None) -> None:
    rollout = kept and {"epoch": kept.epoch, "index": kept.index, "rows": [_to_json(row) for row in kept.rows]}
    partial = folder / f"{FILE_NAME}.partial"
    partial.write_text(json.dumps({"format": FORMAT, "rollout": rollout}))
    partial.replace(folder / FILE_NAME)


def load_state(folder: Path) -> KeptRollout | None:
    """The kept rollout. A checkpoint of TRL's has no such file, and so none."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        state = json.loads(path.read_text())
        version, rollout = state["format"], state.get("rollout")
        if version == FORMAT:
            return rollout and KeptRollout(rollout["epoch"], rollout["index"], [*map(_from_json, rollout["rows"])])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Resume from an earlier checkpoint.") from error
    raise ValueError(f"{path} has format {version}, and this grpokit reads format {FORMAT}. Upgrade grpokit.")


def _to_json(row: Row) -> dict[str, Any]:
    return {
        "prompt_ids": row.prompt_ids,
        "completion_ids": row.completion.token_ids,
        "sampler_logprobs": row.completion.sampler_logprobs,
        "finished": row.completion.finished,
        "advantage": row.advantage,
        "old_logprobs": row.old_logprobs,
    }


def _from_json(row: dict[str, Any]) -> Row:
    completion = Completion(tuple(row["completion_ids"]), tuple(row["sampler_logprobs"]), row["finished"])
    old_logprobs = None if row["old_logprobs"] is None else tuple(row["old_logprobs"])
    return Row(tuple(row["prompt_ids"]), completion, row["advantage"], old_logprobs)
