"""Time and memory to read a prompt file and to check its rows, from 100,000 to 1,000,000 rows. Linux only.

python -m benchmarks.loading
"""

import argparse
import csv
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from grpokit.cli.job import Job
from grpokit.data.files.loading import load_rows
from grpokit.data.prompts import PromptReader
from grpokit.data.rows import check_dataset

FORMATS = ("jsonl", "json", "csv", "parquet")


def problems(count: int) -> Iterator[dict[str, str]]:
    story = "A café sells {} rolls in the morning and {} in the afternoon. " + "Each costs the same as before. " * 4
    for i in range(count):
        yield {"prompt": story.format(i, i % 97) + "How many does it sell?", "answer": str(i + i % 97), "level": "easy"}


def write(folder: Path, count: int) -> None:
    rows = list(problems(count))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rows.json").write_text(json.dumps(rows))
    with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")


def reading(path: Path) -> Callable[[], Any]:
    return lambda: load_rows(str(path), "train", Job())


def checking(path: Path, as_dataset: bool) -> Callable[[], Any]:
    """What `GRPOTrainer` does with every row before it loads a model with a context of 8,192 tokens."""
    rows = datasets.Dataset(pq.read_table(path), fingerprint="rows") if as_dataset else reading(path)()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, unk_token="?")))
    reader = PromptReader(tokenizer=tokenizer, template_kwargs={}, keep_columns=True, max_tokens=8192)
    return lambda: (check_dataset(rows, "rows"), reader.check_lengths(rows))


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(prepare: Callable[[], Callable[[], Any]]) -> tuple[float, float]:
    """CPU seconds, and the peak growth of resident memory."""
    work = prepare()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident_mib("VmRSS"), time.process_time()
    work()
    return time.process_time() - start, resident_mib("VmHWM") - before


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Memory that an earlier measurement freed would hide the next one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    counts = parser.parse_args().rows
    results: dict[str, list[tuple[float, float]]] = {}
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            in_new_process(write, folder, count)
            stages = {f"Read {kind}": partial(reading, folder / f"rows.{kind}") for kind in FORMATS}
            stages["Check a file's rows"] = partial(checking, folder / "rows.parquet", False)
            stages["Check a `Dataset`"] = partial(checking, folder / "rows.parquet", True)
            for stage, prepare in stages.items():
                results.setdefault(stage, []).append(in_new_process(measure, prepare))
    print("| CPU seconds, peak MiB added |", " | ".join(f"{count:,} rows" for count in counts), "|")
    print("| --- " * (len(counts) + 1) + "|")
    for stage, figures in results.items():
        print(f"| {stage} |", " | ".join(f"{seconds:.2f}, {mib:.0f}" for seconds, mib in figures), "|")


if __name__ == "__main__":
    main()
