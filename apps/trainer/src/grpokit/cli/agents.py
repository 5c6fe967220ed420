"""The tools and the environment that the flags name."""

from typing import Any

from grpokit.cli.job import Job
from grpokit.cli.user_code import load_module, place_and_name
from grpokit.errors import UsageError, did_you_mean


def agent_arguments(job: Job) -> dict[str, Any]:
    """For `GRPOTrainer`, which checks what they are. A name may also stand for a list of tools."""
    found = [_load(name, "tool") for name in job.tools or ()]
    tools = [tool for one in found for tool in (one if isinstance(one, list | tuple) else [one])]
    factory = job.environment_factory and _load(job.environment_factory, "environment")
    return {"tools": tools, "environment_factory": factory}


def _load(name: str, kind: str) -> object:
    place, last = place_and_name(name)
    if not place or not last or name.endswith(".py"):
        raise UsageError(f"{name!r} does not name the {kind} in a file or a module. Write file.py:name or module.name.")
    module = load_module(place, name, kind)
    if getattr(module, last, None) is None:
        raise UsageError(f"{place} has no {last!r}.{did_you_mean(last, vars(module))}")
    return getattr(module, last)
