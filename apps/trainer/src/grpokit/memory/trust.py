"""How much of the usable memory a stage may plan for. It falls when memory runs out, and works its way back up."""

from dataclasses import dataclass

_FACTOR = 0.6  # of each back-off
_MOST_BACK_OFFS = 27  # They leave a millionth.
_FIRST_WAIT = 8  # optimizer steps
_LONGER = 4
# After this many steps on the full plan, an error is no longer a repeat of the last.
_FORGOTTEN = 256


@dataclass(frozen=True, slots=True)
class Trust:
    back_offs: int = 0
    wait: int = 0  # optimizer steps before a back-off is undone
    steps: int = 0  # since `back_offs` last changed
    just_failed: bool = False  # in the step that is under way

    @property
    def share(self) -> float:
        return _FACTOR**self.back_offs

    def after_error(self) -> list["Trust"]:
        """Each lower trust in turn. Every repeat lengthens the wait, so a limit that stays is met ever more rarely."""
        wait = self.wait if self.just_failed else max(_FIRST_WAIT, _LONGER * self.wait)
        return [Trust(count, wait, just_failed=True) for count in range(self.back_offs + 1, _MOST_BACK_OFFS + 1)]

    def after_step(self) -> "Trust":
        steps = self.steps + 1
        if self.back_offs and steps >= self.wait:
            return Trust(self.back_offs - 1, self.wait)
        if not self.back_offs and (not self.wait or steps >= _FORGOTTEN):
            return Trust()
        return Trust(self.back_offs, self.wait, steps)
