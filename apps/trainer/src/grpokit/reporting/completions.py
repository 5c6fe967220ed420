"""`log_completions`: a rollout as a table, in the terminal, a Parquet file and wandb."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from grpokit.config import GRPOConfig
from grpokit.data.images.messages import without_images
from grpokit.data.images.thumbnails import as_picture, thumbnails_of
from grpokit.records import ScoredGroup
from grpokit.reporting.console import every_turn, one_line


def log_completions(
    groups: Sequence[ScoredGroup], reward_names: Sequence[str], args: GRPOConfig, step: int, prefix: str
) -> None:
    members = [(scored, member) for scored in groups for member in range(len(scored.texts))]
    rows = [
        {
            "step": step,
            "prompt": without_images(scored.group.members[member].prompt),
            "completion": without_images(scored.texts[member]),
            **dict(zip(reward_names, scored.scores[member], strict=True)),
            **{column: values[member] for column, values in scored.extras.items()},
            "advantage": scored.advantages[member],
        }
        for scored, member in members
    ]
    # Not from the rows, where a reward or an extra column may have taken one of these names.
    for scored, at in members[: args.num_completions_to_print]:
        values = zip((*reward_names, "advantage"), (*scored.scores[at], scored.advantages[at]), strict=True)
        numbers = " ".join(f"{one_line(name)}={value:.3g}" for name, value in values)
        member = scored.group.members[at]
        lines = [
            *every_turn(scored.texts[at]),
            one_line(f"left out: {member.left_out}") if member.left_out else numbers,
        ]
        tqdm.write(f"{one_line(member.prompt)}\n  -> " + "\n     ".join(lines))

    names = list(dict.fromkeys(name for row in rows for name in row))
    table = pa.table({name: _column([row.get(name) for row in rows]) for name in names})
    folder = Path(args.output_dir or ".") / "completions"
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r'[/\\:*?"<>|]', "_", prefix)  # An evaluation set may be named after its Hub id.
    pq.write_table(table, folder / f"{stem}completions_{step:05d}.parquet")

    wandb = sys.modules.get("wandb")
    if "wandb" in (args.report_to or ()) and wandb is not None and wandb.run is not None:
        shown = slice(None, None, len(groups[0].texts) if args.log_unique_prompts else 1)
        cells = [[row.get(name) for name in names] for row in rows[shown]]
        if args.log_multimodal and "images" not in names and any(images := _thumbnails(members[shown])):
            names.append("images")
            for row, own in zip(cells, images, strict=True):
                row.append([wandb.Image(as_picture(thumbnail)) for thumbnail in own])
        wandb.log({f"{prefix}completions": wandb.Table(names, cells, allow_mixed_types=True)})


def _thumbnails(members: Sequence[tuple[ScoredGroup, int]]) -> list[list[str]]:
    return [thumbnails_of(scored.group.members[at].prompt) + thumbnails_of(scored.texts[at]) for scored, at in members]


def _column(values: list[object]) -> pa.Array:
    try:
        column = pa.array(values)
        pq.write_table(pa.table({"trial": column[:0]}), pa.BufferOutputStream())
        return column
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        # Parquet has no column for mixed types, for dicts without keys, or for text with half a surrogate pair.
        return pa.array([json.dumps(value, default=str) for value in values])
