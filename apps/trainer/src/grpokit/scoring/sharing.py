"""Give every rank all of a rollout's judged groups."""

import pickle
from collections.abc import Sequence
from dataclasses import replace

from grpokit.data.checksums import checksum_of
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
    checksum = checksum_of([prompt.content for prompt in prompts])
    parts = ranks.all_gather((list(map(_portable, own)), logged, checksum))
    if any(theirs != checksum for *_, theirs in parts):
        raise ValueError(OTHER_DATA)
    groups = [judged for theirs, *_ in parts for judged in theirs]
    return list(map(_restored, groups, prompts)), Averages.merged([theirs for _, theirs, _ in parts])


def _portable(judged: JudgedGroup) -> JudgedGroup:
    """Members that have the prompt as it was read go without it, and so without its images."""
    prompt = judged.group.prompt
    members = []
    for member in judged.group.members:
        if member.prompt is prompt.content and member.images[: len(prompt.images)] == prompt.images:
            member = replace(member, prompt="", images=member.images[len(prompt.images) :])
        members.append(replace(member, arguments={}))
    extras = {column: _picklable(values) for column, values in judged.extras.items()}
    bare = replace(prompt, content="", columns={}, images=())
    return replace(judged, group=Group(bare, tuple(members)), extras=extras)


def _restored(judged: JudgedGroup, prompt: Prompt) -> JudgedGroup:
    members = tuple(
        member if member.prompt else replace(member, prompt=prompt.content, images=prompt.images + member.images)
        for member in judged.group.members
    )
    return replace(judged, group=Group(prompt, members))


def _picklable(values: list[object]) -> list[object]:
    try:
        pickle.dumps(values)
    except (pickle.PicklingError, AttributeError, TypeError):
        return list(map(str, values))
    return values
