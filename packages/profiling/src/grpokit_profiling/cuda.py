"""CUDA events and peak memory. This module never imports torch and never starts CUDA."""

import sys
import threading
from time import perf_counter
from typing import Any


def running_cuda() -> Any:
    """`torch.cuda` if the program already uses it, or else None."""
    cuda = sys.modules.get("torch.cuda")
    # The attribute is missing while another thread is halfway through importing torch.
    is_initialized = getattr(cuda, "is_initialized", None)
    return cuda if is_initialized is not None and is_initialized() else None


class EventClock:
    """Pooled timing events for one device."""

    def __init__(self, cuda: Any, device: int) -> None:
        self.cuda = cuda
        self.device = device
        self._free: list[Any] = []
        self._idle_stream: Any = None

    @classmethod
    def if_in_use(cls, cuda: Any, device: int) -> "EventClock | None":
        # A new thread starts on device 0, where an event would make every rank open a context.
        return cls(cuda, device) if sys.modules["torch"]._C._cuda_hasPrimaryContext(device) else None

    def record(self, stream: Any) -> Any:
        try:
            event = self._free.pop()
        except IndexError:
            event = self.cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def release(self, *events: Any) -> None:
        self._free.extend(events)

    def anchor(self) -> tuple[Any, float]:
        """An event and the host's time when it happened, taken on an idle stream so as not to wait for any work."""
        if self._idle_stream is None:
            self._idle_stream = self.cuda.Stream(self.device)
        event = self.record(self._idle_stream)
        event.synchronize()
        return event, perf_counter()


class PeakWatch:
    """The most memory allocated on a device between construction and `close`.

    torch has one peak counter a device, so each reset first credits its value to every watch that is open.
    """

    _open: "set[PeakWatch]" = set()  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self, cuda: Any, device: int) -> None:
        self._cuda = cuda
        self._device = device
        self._peak = 0
        with self._lock:
            so_far = cuda.max_memory_allocated(device)
            for watch in self._open:
                if watch._device == device:
                    watch._peak = max(watch._peak, so_far)
            cuda.reset_peak_memory_stats(device)
            self._open.add(self)

    def close(self) -> int:
        with self._lock:
            self._open.discard(self)
            return max(self._peak, self._cuda.max_memory_allocated(self._device))
