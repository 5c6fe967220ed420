"""The program that imports `solution.py` and runs test scripts on it. It is sent as text, like `supervisor`.

Only after the last test does it print the random token that it was given. An exit status would prove nothing, as the
code under test can exit too.
"""

import importlib
import json
import os
import sys
from types import ModuleType


def main() -> None:
    scripts, token = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    solution = importlib.import_module("solution")
    tests = sys.modules["__main__"] = ModuleType("__main__")
    vars(tests).update({name: item for name, item in vars(solution).items() if not name.startswith("__")})
    for script in scripts:
        exec(script, vars(tests))
    os.write(1, token.encode())
    os._exit(0)  # A thread that the solution left behind must not run out the clock.


if __name__ == "__main__":
    main()
