import asyncio
import copy
import json
import pickle
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from grpokit_profiling import Profiler
from grpokit_profiling.profiler import MAX_NODES


def outline(profiler):
    """The summary's indented names, each with its number of calls."""
    rows = profiler.summary().splitlines()[1:]
    return [(row[: len(row) - len(row.lstrip())] + row.split()[0], int(row.split()[1])) for row in rows]


def test_collect_sums_by_name_since_the_last_call(host):
    profiler = Profiler()
    with profiler.span("step"):
        for seconds in (1, 2):
            with profiler.span("forward"):
                host.work(seconds)
        assert profiler.collect() == {"forward": 3}
        host.work(4)
    with profiler.span("forward"):
        host.work(1)
    assert profiler.collect() == {"step": 7, "forward": 1}
    assert profiler.collect() == {}


def test_summary(host):
    profiler = Profiler()
    assert profiler.summary().split() == ["span", "calls", "total", "mean", "share"]
    for _ in range(2):
        with profiler.span("step"):
            host.work(1.5)
            with profiler.span("forward"):
                host.work(0.5)
        profiler.collect()
    assert profiler.summary().splitlines() == [
        "span       calls   total       mean   share",
        "step           2  4.00 s     2.00 s  100.0%",
        "  forward      2  1.00 s  500.00 ms   25.0%",
    ]


def test_summary_inside_an_open_span(host):
    profiler = Profiler()
    with profiler.span("train"):
        with profiler.span("step"):
            host.work(1)
        assert profiler.summary().endswith("100.0%")


def test_a_span_inside_its_own_name_counts_once(host):
    profiler = Profiler()
    with profiler.span("loss"), profiler.span("other"), profiler.span("loss"):
        host.work(2)
    assert profiler.collect() == {"loss": 2, "other": 2}


def test_an_exception_passes_through_and_closes_the_spans(host):
    profiler = Profiler()

    def fail():
        with profiler.span("outer"), profiler.span("inner"):
            host.work(1)
            raise KeyError("boom")

    with pytest.raises(KeyError, match="boom"):
        fail()
    with profiler.span("next"):
        pass
    assert profiler.collect() == {"outer": 1, "inner": 1, "next": 0}
    assert outline(profiler) == [("outer", 1), ("  inner", 1), ("next", 1)]


def test_a_generator_that_outlives_its_parent_span(host):
    profiler = Profiler()

    def rows():
        with profiler.span("read"):
            yield

    with profiler.span("outer"):
        next(generator := rows())
    generator.close()
    with profiler.span("next"):
        pass
    assert outline(profiler) == [("outer", 1), ("  read", 1), ("next", 1)]


def test_threads_nest_apart_and_lose_nothing(host):
    profiler = Profiler()
    both_open = threading.Barrier(2)

    def run(name):
        with profiler.span(name):
            both_open.wait(timeout=30)
            with profiler.span("inner"):
                both_open.wait(timeout=30)
        for _ in range(5000):
            with profiler.span("shared"):
                pass

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, "aa"))
    assert outline(profiler) == [("a", 2), ("  inner", 2), ("shared", 10_000)]


def test_concurrent_tasks_nest_apart_and_get_their_own_lanes(host, tmp_path):
    profiler = Profiler()

    async def task(name):
        with profiler.span(name):
            host.work(1)
            await asyncio.sleep(0)
            with profiler.span(f"{name}.call"):
                host.work(1)
                await asyncio.sleep(0)
            host.work(1)

    async def main():
        with profiler.span("all"):
            await asyncio.gather(task("a"), task("b"))

    asyncio.run(main())
    assert outline(profiler) == [("all", 1), ("  a", 1), ("    a.call", 1), ("  b", 1), ("    b.call", 1)]
    profiler.export_trace(tmp_path / "new" / "trace.json")
    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    lanes = {event["name"]: event["tid"] for event in events if event["ph"] == "X"}
    assert lanes == {"all": 1, "a": 1, "a.call": 1, "b": 2, "b.call": 2}


def test_memory_stays_bounded_without_collecting(host):
    profiler = Profiler(trace_length=100)

    def traced_after(spans):
        for _ in range(spans):
            with profiler.span("tick"):
                host.work(1)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = traced_after(1000), traced_after(20_000)
    finally:
        tracemalloc.stop()
    assert after - before < 20_000
    assert profiler.collect() == {"tick": 21_000}


def test_endless_names_are_pooled(host):
    profiler = Profiler()
    for index in range(MAX_NODES + 50):
        with profiler.span(f"row {index}"):
            host.work(1)
    seconds = profiler.collect()
    assert len(seconds) == MAX_NODES + 1
    assert seconds["(other)"] == 50


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_starts_empty(host, duplicate):
    profiler = Profiler()
    with profiler.span("a"):
        host.work(1)
    assert duplicate(profiler).collect() == {}
    assert profiler.collect() == {"a": 1}


def test_bad_arguments():
    with pytest.raises(ValueError, match="trace_length=-1"):
        Profiler(trace_length=-1)
    with pytest.raises(TypeError, match="must be a string"):
        Profiler().span(3)


def test_torch_is_never_imported():
    script = (
        "import sys, grpokit_profiling as p\n"
        "with p.profiling_context('a', memory=True): pass\n"
        "print(list(p.current_profiler().collect()), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "['a'] False"
