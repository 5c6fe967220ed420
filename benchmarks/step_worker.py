"""A contender's process: it imports its library, says so, and waits for the files of its job and its result.

Nothing else is imported first, because Unsloth must patch transformers, PEFT and TRL before they are used.
"""

import pickle
import sys
from importlib import import_module
from pathlib import Path

READY_MARK = "READY"


def main() -> None:
    library, folder = sys.argv[1], Path(sys.argv[2])
    module = import_module(library)
    if library != "unsloth":
        _ = module.GRPOTrainer  # Both import it lazily.
    from benchmarks.step_run import measure

    print(f"\n{READY_MARK}", flush=True)
    if sys.stdin.readline():
        job = pickle.loads((folder / "job").read_bytes())
        (folder / "timings").write_bytes(pickle.dumps(measure(job).timings))


if __name__ == "__main__":
    main()
