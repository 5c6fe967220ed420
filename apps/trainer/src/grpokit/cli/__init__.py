"""The `grpokit` command."""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Sequence

from grpokit.cli.errors import UsageError
from grpokit.inert import notify

INTERRUPTED = 130
_FIRST_RANK_SPEAKS = 5  # seconds in which, if it has the same mistake to report, its launcher ends the others


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="grpokit", description="Train language models with GRPO.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", add_help=False, help="train a model; with no flags, a small one on arithmetic")
    commands.add_parser("data", add_help=False, help="print the rows of a file as training would see them")
    commands.add_parser("report", add_help=False, help="write an HTML page about one or more runs")
    chosen, flags = parser.parse_known_args(argv)
    try:
        _run(chosen.command, flags)
    except UsageError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(_FIRST_RANK_SPEAKS)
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
    elif command == "report":
        from grpokit.cli.report import report

        report(flags)
    else:
        from grpokit.cli.train import train

        train(flags)
