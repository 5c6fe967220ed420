"""A simulated host clock and GPU, so that tests of times are exact and the event path runs without a device."""

import pytest
import torch

from grpokit_profiling import cuda, profiler


class Stream:
    def __init__(self, stream_id):
        self.stream_id = stream_id
        self.busy_until = 0.0


class Machine:
    def __init__(self):
        self.now = 100.0
        self.stream = Stream(0)
        self.capturing = False
        self.events_made = self.events_recorded = self.resets = self.allocated = self.peak = 0

    def work(self, seconds):
        self.now += seconds

    def launch(self, seconds):
        self.stream.busy_until = max(self.stream.busy_until, self.now) + seconds

    def synchronize(self):
        self.now = max(self.now, self.stream.busy_until)

    def allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def reset_peak(self, device):
        self.resets += 1
        self.peak = self.allocated


class Event:
    def __init__(self, machine):
        self.machine = machine
        machine.events_made += 1

    def record(self, stream):
        self.machine.events_recorded += 1
        self.time = max(self.machine.now, stream.busy_until)

    def synchronize(self):
        self.machine.now = max(self.machine.now, self.time)

    def elapsed_time(self, end):
        assert max(self.time, end.time) <= self.machine.now, "an event was read before it happened"
        return (end.time - self.time) * 1e3


@pytest.fixture
def host(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(profiler, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(cuda, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return machine


@pytest.fixture
def device(host, monkeypatch):
    for name, value in {
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "current_stream": lambda device: host.stream,
        "is_current_stream_capturing": lambda: host.capturing,
        "Stream": lambda device: Stream(1),
        "Event": lambda enable_timing: Event(host),
        "max_memory_allocated": lambda device: host.peak,
        "reset_peak_memory_stats": host.reset_peak,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda device: device == 0, raising=False)
    return host
