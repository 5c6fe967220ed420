"""The stored format of a run's log: a header line, then one JSON record a line. docs/report.md lists the fields."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

FORMAT = 1
NAME = "_runlog.jsonl"

Record = dict[str, Any]

_SCORE = (int, float, type(None))
_HEADER = {"format": int, "model": str, "max_steps": int, "settings": dict}
_MEMBER = {"text": str, "scores": [_SCORE], "reward": _SCORE, "advantage": _SCORE, "tokens": int, "finished": bool}
_SHAPES: dict[str, dict[str, object]] = {
    "step": {"values": dict},
    "log": {"values": dict},
    "memory": {"values": dict},
    "warning": {"text": str},
    "groups": {"names": [str], "groups": [{"prompt": str, "members": [_MEMBER]}]},
    "end": {"finished": bool, "spans": str},
}


@dataclass(frozen=True, slots=True)
class Log:
    header: Record
    records: list[Record]
    damaged: list[int]  # numbers of the lines that could not be read, except an unfinished last one


def encode(records: Iterable[Record]) -> bytes:
    return "".join(json.dumps(record, separators=(",", ":"), allow_nan=False) + "\n" for record in records).encode()


def rounded(value: float) -> float | None:
    """Six digits, and None for what JSON cannot spell."""
    try:
        return float(f"{value:.6g}") if math.isfinite(value) else None
    except OverflowError:
        return None


def numbers(values: Mapping[str, object]) -> dict[str, float | None]:
    return {str(name): rounded(float(value)) for name, value in values.items() if isinstance(value, Real)}


def read(path: Path) -> Log:
    """Raises ValueError for a file that is no log, or of another format."""
    first, *lines = path.read_bytes().split(b"\n")
    header = _parse(first)
    if _fits(header, {"format": int}) and header["format"] != FORMAT:
        raise ValueError(
            f"{path} has format {header['format']}, and this grpokit reads format {FORMAT}. Upgrade grpokit."
        )
    if not _fits(header, _HEADER):
        raise ValueError(
            f"{path}, line 1: this is not the header that grpokit wrote. Restore the file, or remove it to get the "
            "curves of trainer_state.json alone."
        )
    records = []
    damaged = []
    for number, line in enumerate(lines, start=2):
        record = _parse(line)
        if _fits(record, {"kind": str, "step": int}) and _fits(record, _SHAPES.get(record["kind"], {})):
            records.append(record)
        elif line.strip() and number <= len(lines):
            damaged.append(number)
    return Log(header, records, damaged)


def from_history(history: Iterable[Record]) -> list[Record]:
    """The records for a `TrainerState.log_history`."""
    entries = (entry for entry in history if _fits(entry, {"step": int}))
    return [{"kind": "log", "step": entry["step"], "values": _without_step(entry)} for entry in entries]


def up_to_checkpoint(records: Sequence[Record], step: int, history: Iterable[Record]) -> list[Record]:
    """The records that lead to a checkpoint. Its own history stands in where they are missing or another run's."""
    known = from_history(history)
    training = {record["step"]: record["values"] for record in known if "loss" in record["values"]}
    kept = [record for record in records if record["step"] <= step and record["kind"] != "end"]
    agreed = -1
    for record in kept:
        if record["kind"] == "log" and "loss" in record["values"]:
            # These hold timings, so no two runs have the same.
            if not record["values"].items() <= training.get(record["step"], {}).items():
                kept = [record for record in kept if record["step"] <= agreed]
                break
            agreed = record["step"]
    last = max((record["step"] for record in kept if record["kind"] in ("step", "log")), default=-1)
    return kept + [record for record in known if record["step"] > last]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    partial = path.with_name(f"_{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _without_step(entry: Record) -> dict[str, float | None]:
    return numbers({name: value for name, value in entry.items() if name != "step"})


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None


def _fits(value: object, shape: Any) -> bool:
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(key in value and _fits(value[key], shape[key]) for key in shape)
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    return isinstance(value, shape)
