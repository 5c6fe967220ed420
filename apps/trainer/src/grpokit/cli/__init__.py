"""The `grpokit` command."""

import argparse
import sys
from collections.abc import Sequence

from grpokit.cli.errors import UsageError

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="grpokit", description="Train language models with GRPO.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", add_help=False, help="train a model; with no flags, a small one on arithmetic")
    _, flags = parser.parse_known_args(argv)
    try:
        from grpokit.cli.train import train

        train(flags)
    except UsageError as error:
        print(f"grpokit train: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED
    return 0
