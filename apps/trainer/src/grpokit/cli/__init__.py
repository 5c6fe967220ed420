"""The `grpokit` command."""

import argparse
import importlib
import os
import sys
import time
import traceback
from collections.abc import Sequence

from grpokit.checkpoint.folders import SaveError
from grpokit.errors import UsageError
from grpokit.escaping import notify

# Each is a function in a module of the same name, which is imported late because most take seconds.
_COMMANDS = {
    "check": ("check", "sample a small batch, and say whether training could learn"),
    "train": ("train", "train a model; with no flags, a small one on arithmetic"),
    "eval": ("evaluate", "measure a model's pass@k on held-out rows"),
    "export": ("export", "write a run as one plain model folder, with any adapter merged"),
    "report": ("report", "write an HTML page about one or more runs"),
    "data": ("show", "print the rows of a file as training would see them"),
}
INTERRUPTED = 130
_WAIT_FOR_FIRST_RANK = 5  # seconds; if the first rank reports the same mistake, the launcher ends the other ranks


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="grpokit", description="Train language models with GRPO.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, purpose) in _COMMANDS.items():
        commands.add_parser(name, add_help=False, help=purpose)
    chosen, flags = parser.parse_known_args(argv)
    try:
        name, _ = _COMMANDS[chosen.command]
        command = getattr(importlib.import_module(f"grpokit.cli.{name}"), name)
        return int(command(flags) or 0)
    except UsageError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(_WAIT_FOR_FIRST_RANK)
        notify(f"grpokit {chosen.command}: error: {error}")
        return 2
    except SaveError as error:
        notify(f"grpokit {chosen.command}: error: {error}")
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception:  # A reward's error may quote a completion, which Python would print as it is.
        for line in traceback.format_exc().rstrip("\n").split("\n"):
            notify(line)
        return 1
