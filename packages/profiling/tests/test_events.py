"""The CUDA event path, on a simulated device."""

import json

import pytest
import torch

from grpokit_profiling import Profiler
from grpokit_profiling.profiler import MAX_PENDING


def test_time_lands_on_the_span_that_launched_the_work(device):
    profiler = Profiler()
    started = device.now
    with profiler.span("launch"):
        device.launch(5)
    assert device.now == started, "the span waited for the device"
    with profiler.span("read"):
        device.synchronize()
    with profiler.span("host"):
        device.work(2)
    with profiler.span("queued"):
        device.launch(1)
    assert profiler.collect() == {"launch": 5, "read": 0, "host": 2, "queued": 1}


@pytest.mark.parametrize(("gpu", "expected"), [(True, 1), (False, 3)])
def test_host_work_behind_queued_kernels(device, gpu, expected):
    profiler = Profiler()
    device.launch(2)
    with profiler.span("reward", gpu=gpu):
        device.work(3)
    assert profiler.collect() == {"reward": expected}
    assert "3.00 s" in profiler.summary()


def test_capture_gets_no_events(device):
    profiler = Profiler()
    with profiler.span("begins capture"):
        device.capturing = True
        with profiler.span("captured"):
            device.work(1)
    assert device.events_recorded == 1
    device.capturing = False
    assert profiler.collect() == {"begins capture": 1, "captured": 1}


def test_an_unused_device_is_left_alone(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    profiler = Profiler()
    with profiler.span("thread"):
        device.work(1)
    assert profiler.collect() == {"thread": 1}
    assert device.events_made == 0


def test_events_are_pooled_without_collecting(device):
    profiler = Profiler(trace_length=10)
    spans = 4 * MAX_PENDING
    for _ in range(spans):
        with profiler.span("kernel"):
            device.launch(1)
    assert device.events_made <= 2 * MAX_PENDING + 1
    assert profiler.collect() == {"kernel": spans}


def test_peak_memory_nests_and_is_opt_in(device):
    profiler = Profiler()
    device.allocate(900 << 20)
    device.allocate(-890 << 20)
    with profiler.span("plain"):
        pass
    assert device.resets == 0
    with profiler.span("outer", memory=True):
        device.allocate(100 << 20)
        device.allocate(-100 << 20)
        with profiler.span("inner", memory=True):
            device.allocate(20 << 20)
    assert profiler.peak_memory() == {"outer": 110 << 20, "inner": 30 << 20}
    assert profiler.summary().endswith(" 30 MiB")


def test_the_trace_has_both_tracks_on_one_clock(device, tmp_path):
    profiler = Profiler()
    with profiler.span("step"):
        for name in ("forward", "backward"):
            with profiler.span(name):
                device.launch(4)
                device.work(1)
    profiler.export_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"].split()[0] for event in events if event["ph"] == "M"}
    assert sorted(tracks.values()) == ["GPU", "host"]
    assert {(tracks[e["tid"]], e["name"]): (e["ts"] / 1e6, e["dur"] / 1e6) for e in events if e["ph"] == "X"} == {
        ("host", "step"): (0, 2),
        ("host", "forward"): (0, 1),
        ("host", "backward"): (1, 1),
        ("GPU", "step"): (0, 8),
        ("GPU", "forward"): (0, 4),
        ("GPU", "backward"): (4, 4),
    }
