"""One CUDA graph of the decode step for each batch size, all in one memory pool."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from grpokit_generation.rows import MAX_ROWS
from grpokit_generation.support import Unsupported

BUCKETS = (8, 16, 32, 64, 128, 192, 256, 384, MAX_ROWS)


def bucket_for(rows: int) -> int:
    return next(bucket for bucket in BUCKETS if bucket >= rows)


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
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._tried: set[int] = set()  # The buckets that have run without a graph.
        self._pool: Any = None
        self._fingerprint: Hashable = None

    def prepare(self, step: Callable[[int], None], rows: int, fingerprint: Hashable) -> None:
        """Be ready for every batch of up to `rows`. `step(bucket)` is run to warm up, so it must change nothing.

        Raises `Unsupported` if a step fails even without a graph.
        """
        if fingerprint != self._fingerprint:
            self._drop()
            self._fingerprint = fingerprint
        # The largest comes first, so that the others fit into its part of the pool.
        buckets = [bucket for bucket in reversed(BUCKETS) if bucket <= bucket_for(rows)]
        if self.obstacle is None:
            self.obstacle = self._capture_all(step, buckets)
        if self.obstacle is not None:
            self._try_all(step, buckets)

    def _capture_all(self, step: Callable[[int], None], buckets: list[int]) -> str | None:
        for bucket in buckets:
            if bucket in self._graphs:
                continue
            try:
                self._graphs[bucket] = self._warm_up_and_capture(step, bucket)
            except Exception as error:
                self._drop()
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                return f"the model's decode step cannot be captured: {error!r:.300}"
            self.captures += 1
        return None

    def _try_all(self, step: Callable[[int], None], buckets: list[int]) -> None:
        """Each bucket has kernels of its own, and one that does not compile must show before the rollout starts."""
        for bucket in buckets:
            if bucket in self._tried:
                continue
            try:
                step(bucket)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise Unsupported(f"the engine's decode step failed: {error!r:.300}") from error
            self._tried.add(bucket)

    def replay(self, bucket: int) -> None:
        self._graphs[bucket].replay()

    def _drop(self) -> None:
        if self._graphs:
            torch.cuda.synchronize(self._device)
        self._graphs.clear()
        self._tried.clear()
        self._pool = torch.cuda.graph_pool_handle()  # A pool cannot be used again once its last graph is gone.

    def _warm_up_and_capture(self, step: Callable[[int], None], bucket: int) -> torch.cuda.CUDAGraph:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream), _no_garbage_collection():
                step(bucket)  # Compiles kernels and makes cuBLAS's workspace for this stream.
                if not self._graphs:
                    with _host_waits_raise():  # Far easier to recover from than a broken capture.
                        step(bucket)
                self._stream.synchronize()
                torch.cuda.empty_cache()  # The allocator cannot free its idle blocks during a capture.
                return self._capture(step, bucket)
        finally:
            torch.cuda.synchronize(self._device)

    def _capture(self, step: Callable[[int], None], bucket: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Data loaders and NCCL's watchdog use CUDA from other threads.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            step(bucket)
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
