"""The cost of an empty span, on the host and, where there is a GPU, with CUDA events."""

import statistics
import time
from collections.abc import Callable

import torch

from grpokit_profiling import Profiler, profiling_context, profiling_decorator

SPANS = 1000
ROUNDS = 51


class Owner:
    def __init__(self) -> None:
        self.profiler = Profiler()

    def span(self) -> None:
        with self.profiler.span("span"):
            pass

    def context(self) -> None:
        with profiling_context(self, "context"):
            pass

    @profiling_decorator
    def decorated(self) -> None:
        pass

    def with_memory(self) -> None:
        with self.profiler.span("memory", memory=True):
            pass


def microseconds(call: Callable[[], None], profiler: Profiler, rounds: int) -> tuple[float, float]:
    """Median cost a span, in the hot path and later in `collect`. The call to `call` is included."""
    hot, later = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(SPANS):
            call()
        middle = time.perf_counter()
        profiler.collect()
        hot.append(middle - start)
        later.append(time.perf_counter() - middle)
    return statistics.median(hot) / SPANS * 1e6, statistics.median(later) / SPANS * 1e6


def report(device: str, *, rounds: int, memory: bool) -> None:
    owner = Owner()
    calls = {"Profiler.span": owner.span, "profiling_context": owner.context, "profiling_decorator": owner.decorated}
    if memory:
        calls["Profiler.span(memory=True)"] = owner.with_memory
    for name, call in calls.items():
        hot, later = microseconds(call, owner.profiler, rounds)
        print(f"| {device} | `{name}` | {hot:.2f} | {later:.2f} |", flush=True)


def main() -> None:
    print("| Device | Call | us a span | us a span in `collect` |\n| --- | --- | --- | --- |")
    report("CPU", rounds=ROUNDS, memory=False)
    if torch.cuda.is_available():
        torch.ones(1, device="cuda")
        report(torch.cuda.get_device_name(), rounds=5, memory=True)


if __name__ == "__main__":
    main()
