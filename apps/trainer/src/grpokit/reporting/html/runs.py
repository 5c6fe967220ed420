"""What the page shows of one run, from its log or else from a `trainer_state.json`."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from grpokit.checkpoint import folders
from grpokit.reporting.html import log
from grpokit.reporting.html.log import Log, Record

POINTS = 400  # of a curve: about one for each pixel of a chart's width
STATE = "trainer_state.json"
_TIMING = "profiling/Time taken: "

Series = dict[int, float]


def load(path: Path) -> Record:
    """`path` is a run's folder, a checkpoint, a log or a trainer's state. Raises ValueError or OSError."""
    file = _source(path)
    stored = log.read(file) if file.suffix.lower() == ".jsonl" else _read_state(file)
    series = _series(stored.records)
    timings = {name.removeprefix(_TIMING): series.pop(name) for name in list(series) if name.startswith(_TIMING)}
    by_kind: dict[str, list[Record]] = defaultdict(list)
    for record in stored.records:
        by_kind[record["kind"]].append(record)
    end = by_kind["end"][-1] if by_kind["end"] else None
    return {
        "model": stored.header["model"],
        "settings": {name: str(value) for name, value in stored.header["settings"].items()},
        "steps": max((record["step"] for record in (*by_kind["step"], *by_kind["log"])), default=0),
        "max_steps": stored.header["max_steps"],
        "status": _status(file, end),
        "curves": {name: _curve(values) for name, values in series.items()},
        "seconds": _seconds(timings),
        "spans": end["spans"] if end else "",
        "memory": {name: max(values.values()) for name, values in _series(by_kind["memory"], ("memory",)).items()},
        "warnings": _warnings(by_kind["warning"], stored.damaged, file),
        "samples": by_kind["groups"],
    }


def _source(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.exists():
        raise ValueError(f"{path} does not exist. Name a run's output_dir; the working folder is {Path.cwd()}.")
    saved = (folder / STATE for folder in reversed(folders.listed(path).values()))
    for file in (path / log.NAME, path / STATE, *saved):
        if file.is_file():
            return file
    below = sorted(file.parent for name in (log.NAME, STATE) for file in path.glob(f"*/{name}"))
    example = f", such as {below[0]}" if below else ""
    raise ValueError(f"{path} has no {log.NAME}, {STATE} or checkpoint. Name a run's output_dir{example}.")


def _read_state(file: Path) -> Log:
    advice = f"Name a run's output_dir, or a {STATE} as the trainer wrote it."
    try:
        state = json.loads(file.read_bytes(), parse_int=_integer)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}. {advice}") from error
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise ValueError(f"{file} has no log_history. {advice}")
    records = log.from_history(state["log_history"])
    if len(records) < len(state["log_history"]):
        raise ValueError(f"{file} has an entry in log_history whose step is not an integer. {advice}")
    planned = state.get("max_steps")
    if not isinstance(planned, int):
        planned = 0
    return Log({"model": "", "settings": {}, "max_steps": planned}, records, [])


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 19 else float(digits)


def _status(file: Path, end: Record | None) -> str:
    if end:
        return "finished" if end["finished"] else "stopped"
    if file.suffix.lower() == ".jsonl":
        return "running or killed"
    return f"read from {STATE}"


def _series(records: Sequence[Record], kinds: Sequence[str] = ("log", "step")) -> dict[str, Series]:
    series: dict[str, Series] = defaultdict(dict)
    for record in records:
        if record["kind"] in kinds:
            step = record["step"]
            for name, value in record["values"].items():
                if type(value) in (float, int) and abs(value) < 1e300:  # so that sums stay finite
                    series[name][step] = value
    return series


def _curve(series: Series) -> dict[str, object]:
    """Every point, or the mean and range of each stretch of steps, so that a spike stays visible."""
    steps = sorted(series)
    values = [series[step] for step in steps]
    size = math.ceil(len(steps) / POINTS)
    if size == 1:
        return {"steps": steps, "values": values}
    stretches = [values[first : first + size] for first in range(0, len(values), size)]
    return {
        "steps": [steps[min(first + size, len(steps)) - 1] for first in range(0, len(steps), size)],
        "values": [log.rounded(sum(stretch) / len(stretch)) for stretch in stretches],
        "low": [min(stretch) for stretch in stretches],
        "high": [max(stretch) for stretch in stretches],
    }


def _seconds(timings: dict[str, Series]) -> dict[str, float | None]:
    """Per step. Each logged timing is a mean over the steps since the log before it."""
    ends = sorted({step for series in timings.values() for step in series if step > 0})
    if not ends:
        return {}
    shares = {end: (end - start) / ends[-1] for start, end in zip([0, *ends], ends, strict=False)}
    return {
        name: log.rounded(sum(seconds * shares.get(step, 0) for step, seconds in series.items()))
        for name, series in timings.items()
    }


def _warnings(records: Sequence[Record], damaged: Sequence[int], file: Path) -> list[Record]:
    found: dict[str, Record] = {}
    for record in records:
        found.setdefault(record["text"], {"step": record["step"], "text": record["text"]})
    if damaged:
        text = f"Damaged lines of {file.name} are left out: {len(damaged)}, starting with line {damaged[0]}."
        return [{"step": None, "text": text}, *found.values()]
    return list(found.values())
