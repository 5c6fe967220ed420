"""Which requests decode now and where their keys and values lie. No tensors here."""

import bisect
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

# A prefill costs as much as several decode steps, so rows are admitted in batches, once this share is left running.
_REFILL_AT = 0.75


@dataclass(frozen=True, slots=True)
class Request:
    """One completion, from its admission to its end. It decodes as one row of the batch."""

    prompt: int
    member: int
    batch_slot: int
    prompt_start: int
    own_start: int
    last_step: int  # The decode step after which the row has reached the length cap.

    @property
    def key(self) -> tuple[int, int]:
        return self.prompt, self.member


class FreeSlots:
    """First-fit allocation of contiguous cache slots."""

    def __init__(self, size: int) -> None:
        self._gaps = [(0, size)]  # Sorted (start, end) pairs that never touch.

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def release(self, start: int, size: int) -> None:
        end = start + size
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))


def cache_slots_wanted(prompt_lengths: Sequence[int], group_size: int, max_new_tokens: int, max_rows: int) -> int:
    """The cache size beyond which more would hardly let more rows run."""
    rows = min(len(prompt_lengths) * group_size, max_rows)
    # A group's slowest member keeps its prompt resident while later groups come in.
    resident_prompts = min(rows, 3 * -(-rows // group_size)) + 1
    return rows * max_new_tokens + sum(sorted(prompt_lengths)[-resident_prompts:])


class Scheduler:
    """Admits requests in order. `cache_slots` must hold the longest prompt with one completion."""

    def __init__(
        self, prompt_lengths: Sequence[int], group_size: int, max_new_tokens: int, *, cache_slots: int, max_rows: int
    ) -> None:
        self.running: dict[int, Request] = {}  # By batch slot, in order of admission, so a group's members adjoin.
        self.waiting = deque((prompt, member) for prompt in range(len(prompt_lengths)) for member in range(group_size))
        self._prompt_lengths = prompt_lengths
        self._max_new_tokens = max_new_tokens
        self._cache_slots = FreeSlots(cache_slots)
        self._batch_slots = list(reversed(range(max_rows)))
        self._prompt_starts: dict[int, int] = {}
        self._unfinished = [group_size] * len(prompt_lengths)
        self._refill_at = 0.0

    def admit(self, step: int) -> list[Request]:
        """The requests that start before decode step `step + 1`. Member 0 brings its prompt, which needs a prefill."""
        admitted: list[Request] = []
        if len(self.running) > self._refill_at:
            return admitted
        while self.waiting and self._batch_slots:
            prompt, member = self.waiting[0]
            # A prompt comes in together with its first row. Alone it could leave no room for any of its rows.
            prompt_slots = 0 if member else self._prompt_lengths[prompt]
            start = self._cache_slots.take(prompt_slots + self._max_new_tokens)
            if start is None:
                break
            self.waiting.popleft()
            prompt_start = self._prompt_starts.setdefault(prompt, start)
            last_step = step + self._max_new_tokens - 1  # The first token comes from the prefill.
            request = Request(prompt, member, self._batch_slots.pop(), prompt_start, start + prompt_slots, last_step)
            self.running[request.batch_slot] = request
            admitted.append(request)
        self._refill_at = _REFILL_AT * len(self.running)
        return admitted

    def should_respond(self, paused: int) -> bool:
        """Whether paused rows get their responses now. They wait for the rest, unless other rows need their place."""
        decoding = len(self.running) - paused
        return paused > 0 and decoding <= (_REFILL_AT * len(self.running) if self.waiting else 0)

    def retire(self, request: Request) -> None:
        del self.running[request.batch_slot]
        self._batch_slots.append(request.batch_slot)
        self._cache_slots.release(request.own_start, self._max_new_tokens)
        self._unfinished[request.prompt] -= 1
        if not self._unfinished[request.prompt]:
            self._cache_slots.release(self._prompt_starts.pop(request.prompt), self._prompt_lengths[request.prompt])
