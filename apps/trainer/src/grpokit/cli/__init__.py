"""The `grpokit` command."""

import argparse
import sys
import traceback
from collections.abc import Sequence

from grpokit.cli.errors import UsageError
from grpokit.inert import notify

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="grpokit", description="Train language models with GRPO.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", add_help=False, help="train a model; with no flags, a small one on arithmetic")
    commands.add_parser("data", add_help=False, help="print the rows of a file as training would see them")
    chosen, flags = parser.parse_known_args(argv)
    try:
        _run(chosen.command, flags)
    except UsageError as error:
        notify(f"grpokit {chosen.command}: error: {error}")
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception:  # A reward's error may quote a completion, which Python would print as it is.
        for line in traceback.format_exc().rstrip("\n").split("\n"):
            notify(line)
        return 1
    return 0


def _run(command: str, flags: Sequence[str]) -> None:
    if command == "data":
        from grpokit.cli.show import show

        show(flags)
    else:
        from grpokit.cli.train import train

        train(flags)
