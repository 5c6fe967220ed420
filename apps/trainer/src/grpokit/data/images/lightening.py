"""Drop the pixels of groups that are kept for their scores, so that memory does not grow with an evaluation."""

from dataclasses import replace
from os import PathLike

from grpokit.data.images.messages import COLUMNS, column_images
from grpokit.data.images.thumbnails import with_thumbnails
from grpokit.records import Group, ScoredGroup


def without_pixels(scored: ScoredGroup) -> ScoredGroup:
    """Messages keep thumbnails, and image columns stay only if they hold paths."""
    prompt = scored.group.prompt
    if not any(member.images for member in scored.group.members):
        return scored
    content = with_thumbnails(prompt.content)
    are_paths = all(isinstance(source, str | PathLike) for source in column_images(prompt.columns) or ())
    columns = {name: value for name, value in prompt.columns.items() if are_paths or name not in COLUMNS}
    texts = tuple(map(with_thumbnails, scored.texts))
    members = tuple(
        replace(
            member,
            prompt=content if member.prompt is prompt.content else with_thumbnails(member.prompt),
            messages=text if member.messages and isinstance(text, list) else None,
            images=(),
        )
        for member, text in zip(scored.group.members, texts, strict=True)
    )
    light = replace(prompt, content=content, columns=columns, images=())
    return replace(scored, group=Group(light, members), texts=texts)
