"""One CUDA graph of the decode step for each of its shapes, all in one memory pool."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from grpokit_generation.pages import MAX_WIDTH
from grpokit_generation.rows import MAX_ROWS
from grpokit_generation.support import Unsupported

# With many tokens a step is bound by arithmetic, so padding costs in full.
BUCKETS = (8, 16, 32, 64, 128, 192, *range(256, MAX_ROWS + 1, 32), MAX_ROWS + MAX_WIDTH)
CHEAP_TOKENS = 256  # Up to here, a step takes little longer for having more tokens.


class Shape(NamedTuple):
    tokens: int
    wide: bool  # whether a row may have several
    drafts: int = 0  # If any, this is no step: a multi-token head drafts so many tokens a row.


def bucket_for(tokens: int) -> int:
    return next(bucket for bucket in BUCKETS if bucket >= tokens)


@contextmanager
def _host_waits_raise() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch announces that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting some other, dead graph during a capture would invalidate it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class StepGraphs:
    def __init__(self, device: torch.device, obstacle: str | None) -> None:
        self.obstacle = obstacle  # Why steps run without graphs. A failed capture sets it for good.
        self.captures = 0
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._tried: set[Shape] = set()  # The shapes that have run without a graph.
        self._pool: Any = None
        self._fingerprint: Hashable = None

    def keep_for(self, fingerprint: Hashable) -> None:
        """Drop the graphs if what they have baked in has changed."""
        if fingerprint != self._fingerprint:
            self._drop()
            self._fingerprint = fingerprint

    def holds(self, shape: Shape) -> bool:
        return shape in self._graphs

    def is_ready(self, shape: Shape) -> bool:
        return shape in self._graphs or shape in self._tried

    def prepare(self, step: Callable[[Shape], None], shape: Shape) -> None:
        """`step(shape)` is run to warm up, so it must change nothing. Raises `Unsupported` if it fails even so."""
        if self.obstacle is None:
            self.obstacle = self._add_graph(step, shape)
        if self.obstacle is None:
            return
        try:
            step(shape)  # Each shape has kernels of its own, which may not compile.
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Unsupported(f"the engine's decode step failed: {error!r:.300}") from error
        self._tried.add(shape)

    def replay(self, shape: Shape) -> None:
        self._graphs[shape].replay()

    def _add_graph(self, step: Callable[[Shape], None], shape: Shape) -> str | None:
        try:
            self._graphs[shape] = self._warm_up_and_capture(step, shape)
        except Exception as error:
            self._drop()
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"the model's decode step cannot be captured: {error!r:.300}"
        self.captures += 1
        return None

    def _drop(self) -> None:
        if self._graphs:
            torch.cuda.synchronize(self._device)
        self._graphs.clear()
        self._tried.clear()
        self._pool = torch.cuda.graph_pool_handle()  # A pool cannot be used again once its last graph is gone.

    def _warm_up_and_capture(self, step: Callable[[Shape], None], shape: Shape) -> torch.cuda.CUDAGraph:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream), _no_garbage_collection():
                step(shape)  # Compiles kernels and makes cuBLAS's workspace for this stream.
                if not self._graphs:
                    with _host_waits_raise():  # Far easier to recover from than a broken capture.
                        step(shape)
                self._stream.synchronize()
                torch.cuda.empty_cache()  # The allocator cannot free its idle blocks during a capture.
                return self._capture(step, shape)
        finally:
            torch.cuda.synchronize(self._device)

    def _capture(self, step: Callable[[Shape], None], shape: Shape) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Data loaders and NCCL's watchdog use CUDA from other threads.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            step(shape)
        except BaseException:
            with suppress(RuntimeError):
                self._end_capture(graph)
            raise
        self._end_capture(graph)
        return graph

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # A broken capture leaves the allocator and the random generator in capture mode. A sound one frees the
            # generator again.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            sound = torch.cuda.CUDAGraph()
            sound.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            sound.capture_end()
            raise
