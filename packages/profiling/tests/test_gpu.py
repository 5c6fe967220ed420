import json

import pytest
import torch

from grpokit_profiling import Profiler
from grpokit_profiling.profiler import MAX_PENDING

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def warm_device():
    torch.ones(1, device="cuda")
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def test_time_lands_on_the_launching_span_without_a_wait(tmp_path):
    profiler = Profiler()
    with profiler.span("launch"):
        torch.cuda._sleep(1_000_000_000)
    assert not torch.cuda.current_stream().query(), "the span waited for the device"
    with profiler.span("wait"):
        torch.cuda.synchronize()
    seconds = profiler.collect()
    assert seconds["launch"] > 5 * seconds["wait"], seconds

    profiler.export_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    launch = {event["cat"]: event for event in events if event["name"] == "launch"}
    assert launch["gpu"]["dur"] == pytest.approx(seconds["launch"] * 1e6, rel=0.01), launch
    assert abs(launch["gpu"]["ts"] - launch["host"]["ts"]) < launch["gpu"]["dur"] / 5, launch


def test_spans_in_and_around_graph_capture():
    profiler = Profiler()
    value = torch.zeros(1, device="cuda").add_(1)
    graph = torch.cuda.CUDAGraph()
    with profiler.span("around"), torch.cuda.graph(graph), profiler.span("inside"):
        value.add_(1)
    with profiler.span("replay"):
        graph.replay()
    assert value.item() == 2
    assert set(profiler.collect()) == {"around", "inside", "replay"}


def test_peak_memory():
    profiler = Profiler()
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    with profiler.span("plain"):
        pass
    assert torch.cuda.max_memory_allocated() == peak

    with profiler.span("outer", memory=True):
        torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
        with profiler.span("inner", memory=True):
            torch.empty(16 << 20, dtype=torch.uint8, device="cuda")
    peaks = profiler.peak_memory()
    assert peaks["outer"] - peaks["inner"] == pytest.approx(16 << 20, abs=2 << 20), peaks


def test_many_uncollected_spans():
    profiler = Profiler()
    for _ in range(2 * MAX_PENDING):
        with profiler.span("tick"):
            pass
    assert profiler.summary().splitlines()[1].split()[:2] == ["tick", str(2 * MAX_PENDING)]
