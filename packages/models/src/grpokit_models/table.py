"""The docs' table of models, from the registry."""

from dataclasses import replace

from grpokit_models.family import Family
from grpokit_models.registry import FAMILIES, HEADS_ONLY, WRAPPERS

_COLUMNS = ("Family", "`model_type`", "Rollout engine", "Packing", "Fused step and layers", "Fused head")


def models_table() -> str:
    """Markdown, with one row a family and one column for each fast path that its parts allow."""
    rows = [_family_row(family) for family in sorted(FAMILIES.values(), key=lambda family: family.title.lower())]
    for wrapper in WRAPPERS.values():
        if wrapper.text:
            rows.append(_family_row(replace(wrapper.text, model_type=wrapper.model_type)))
        else:
            rows.append((wrapper.title, f"`{wrapper.model_type}`", *["as its language model"] * 3, "yes"))
    heads_only = ", ".join(f"`{model_type}`" for model_type in sorted(HEADS_ONLY))
    rows.append(("Others that scale or cap their logits", heads_only, "no", "no", "no", "yes"))
    lines = [_COLUMNS, ("---",) * len(_COLUMNS), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _family_row(family: Family) -> tuple[str, ...]:
    return family.title, f"`{family.model_type}`", "yes", "yes", "yes" if family.block else "no", "yes"
