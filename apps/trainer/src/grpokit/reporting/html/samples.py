"""Which groups a run's log keeps, and how much of their text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from grpokit.data.images.thumbnails import thumbnails_of
from grpokit.escaping import shortened
from grpokit.reporting.html.log import Record, rounded
from grpokit.reporting.turns import turns

if TYPE_CHECKING:
    from grpokit.records import Messages, ScoredGroup

_GROUPS = 8
_SAMPLE_CHARACTERS = 48_000
_TEXT_CHARACTERS = 4_000
_LEAST_TURN = 80
_SPACING = 12
_SAMPLE_IMAGES = 16  # thumbnails of a few kilobytes each


def next_sample(step: int) -> int:
    """Gaps grow with the run, so however early it stops the sample is spread over it, and it stays small."""
    return step + max(1, step // _SPACING)


def sample(groups: Sequence["ScoredGroup"], reward_names: Sequence[str], step: int, with_images: bool) -> Record:
    """Whole groups, in the rollout's order, while they fit."""
    kept: list[Record] = []
    room = _SAMPLE_CHARACTERS
    for scored in groups[:_GROUPS]:
        group = _group(scored)
        room -= len(group["prompt"]) + sum(len(member["text"]) for member in group["members"])
        if kept and room < 0:
            break
        kept.append(group)
    if with_images:
        _add_images(kept, groups)
    return {"kind": "groups", "step": step, "names": list(reward_names), "groups": kept}


def _add_images(records: Sequence[Record], groups: Sequence["ScoredGroup"]) -> None:
    """Prompts come first. A member gets those of its tools, and of its prompt if that is not the group's."""
    owners: list[tuple[Record, object]] = []
    for record, scored in zip(records, groups, strict=False):
        owners.append((record, scored.group.members[0].prompt))
    for record, scored in zip(records, groups, strict=False):
        first = scored.group.members[0].prompt
        for entry, member, text in zip(record["members"], scored.group.members, scored.texts, strict=True):
            owners += [(entry, text)] if member.prompt is first else [(entry, member.prompt), (entry, text)]
    room = _SAMPLE_IMAGES
    for owner, chat in owners:
        if room and (thumbnails := thumbnails_of(chat)[:room]):
            owner.setdefault("images", []).extend(thumbnails)
            room -= len(thumbnails)


def _group(scored: "ScoredGroup") -> Record:
    members = scored.group.members
    limit = min(_TEXT_CHARACTERS, _SAMPLE_CHARACTERS // (len(members) + 1))
    return {
        "prompt": _text((scored.group.kept or members)[0].prompt, limit),
        "members": [
            {
                "text": _text(scored.texts[at], limit) + _if_left_out(member.left_out),
                "scores": [rounded(score) for score in scored.scores[at]],
                "reward": rounded(scored.rewards[at]),
                "advantage": rounded(scored.advantages[at]),
                "tokens": int(member.written),
                "finished": bool(member.completion.finished),
            }
            for at, member in enumerate(members)
        ],
    }


def _if_left_out(cause: str | None) -> str:
    return f"\n[left out] {cause}" if cause else ""


def _text(content: "str | Messages", limit: int) -> str:
    """The longest turns are shortened first, so that none is lost."""
    texts = turns(content)
    room, each = limit, limit
    for shorter, length in enumerate(sorted(map(len, texts))):
        each = room // (len(texts) - shorter)
        if length > each:
            break
        room -= length
    return "\n".join(shortened(text, max(each, min(limit, _LEAST_TURN))) for text in texts)
