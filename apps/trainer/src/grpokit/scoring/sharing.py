"""Give every rank all of a rollout's judged groups."""

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import replace

from grpokit.distributed.partition import OTHER_DATA
from grpokit.distributed.ranks import Ranks
from grpokit.metrics.averages import Averages
from grpokit.records import Group, JudgedGroup, Metrics, Prompt


def share_groups(
    prompts: Sequence[Prompt], own: Sequence[JudgedGroup], logged: Averages, ranks: Ranks
) -> tuple[list[JudgedGroup], Metrics]:
    """Dataset columns and environments may not pickle, so they are not all-gathered. Each rank has every prompt."""
    if ranks.size == 1:
        return list(own), Averages.merged([logged])
    checksum = zlib.crc32(ascii([prompt.content for prompt in prompts]).encode())
    parts = ranks.all_gather((list(map(_portable, own)), logged, checksum))
    if any(theirs != checksum for *_, theirs in parts):
        raise ValueError(OTHER_DATA)
    groups = [judged for theirs, *_ in parts for judged in theirs]
    whole = [
        replace(judged, group=Group(prompt, judged.group.members))
        for prompt, judged in zip(prompts, groups, strict=True)
    ]
    return whole, Averages.merged([theirs for _, theirs, _ in parts])


def _portable(judged: JudgedGroup) -> JudgedGroup:
    members = tuple(replace(member, arguments={}) for member in judged.group.members)
    extras = {column: _picklable(values) for column, values in judged.extras.items()}
    return replace(judged, group=Group(replace(judged.group.prompt, columns={}), members), extras=extras)


def _picklable(values: list[object]) -> list[object]:
    try:
        pickle.dumps(values)
    except (pickle.PicklingError, AttributeError, TypeError):
        return list(map(str, values))
    return values
