"""One try at a stage, which may run out of memory and be made again on a smaller plan."""

from dataclasses import dataclass
from types import TracebackType

import torch


@dataclass
class Attempt:
    """Use it as `for attempt in planner...: with attempt: work`. The loop ends with the first that succeeds."""

    token_budget: int = 0  # of an update's passes
    is_last: bool = False
    failure: str | None = None  # Only the message is kept, as the traceback holds the attempt's tensors.

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if self.is_last or not isinstance(error, torch.OutOfMemoryError):
            return False
        self.failure = str(error)
        return True
