"""Say what has been left out, and stop a run whose failures last."""

import logging
from collections import Counter
from collections.abc import Sequence

from grpokit.escaping import escaped
from grpokit.records import JudgedGroup

logger = logging.getLogger("grpokit")

_PATIENCE = 3  # rollouts in a row
_MOST_WARNINGS = 20


class Outages:
    """Every rank sees the same groups, and so stops at the same point."""

    def __init__(self) -> None:
        self._streak = 0
        self._has_worked = False
        self._said: set[str] = set()

    def check(self, groups: Sequence[JudgedGroup]) -> None:
        members = [member for judged in groups for member in judged.group.members]
        causes = Counter(member.left_out for member in members if member.left_out)
        lost = causes.total()
        self._has_worked |= lost < len(members)
        self._streak = self._streak + 1 if 2 * lost >= len(members) else 0
        if not causes:
            return
        [(cause, _)] = causes.most_common(1)
        if self._streak >= _PATIENCE or (not self._has_worked and len(groups) > 1):
            how_long = f"in each of {self._streak} rollouts in a row" if self._streak > 1 else "from the start"
            raise RuntimeError(
                f"Half or more of the completions were left out {how_long}. {escaped(cause)}\n"
                "Mend that and resume. If it passes by itself, raise max_retries."
            )
        if cause not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(cause)
            logger.warning(
                "%d of %d completions are left out; see frac_left_out. %s", lost, len(members), escaped(cause)
            )
