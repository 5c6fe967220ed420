"""Find the row that a reward failed on only once the run is saved: the search calls it again, and it may hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from grpokit.distributed.ddp import Replicas
from grpokit.distributed.ranks import Ranks
from grpokit.escaping import notify
from grpokit_rewards import Rewards


@contextmanager
def blaming_last(rewards: Rewards, ranks: Ranks, weights: Replicas, timeout: float | None) -> Iterator[None]:
    """Around the block that saves the run. Every rank's error gets the note, as a launcher may show only one."""
    with rewards.deferred_searches() as searches:
        try:
            yield
        except BaseException as error:
            if ranks.all_know(error):
                search = next((run for failure, run in searches if failure is error), None)
                with suppress(Exception), ranks.together():  # It must not hide the first error.
                    _blame(error, search, timeout, ranks, weights)
            raise


def _blame(
    error: BaseException,
    search: Callable[[float | None], str] | None,
    timeout: float | None,
    ranks: Ranks,
    weights: Replicas,
) -> None:
    if not any(ranks.all_gather(search is not None)):
        return
    if search:
        notify(f"A reward raised {error!r:.200}. It is called again to find the row, and Ctrl-C skips that.")
    with weights.gathered():  # for a reward that runs the model
        own = search and search(timeout)
    found = [note for note in ranks.all_gather(own) if note]
    error.add_note(own or found[0])
