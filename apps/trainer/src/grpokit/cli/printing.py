"""Print on the first rank alone, with each line escaped for a terminal."""

import os

from grpokit.config import GRPOConfig
from grpokit.escaping import escaped, notify


def say(text: str = "") -> None:
    if os.environ.get("RANK", "0") == "0":
        print(*map(escaped, text.split("\n")), sep="\n", flush=True)


def warn(sentence: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        notify(sentence)


def devices(args: GRPOConfig) -> str:
    if args.world_size == 1:
        return str(args.device)
    return f"{args.world_size} {args.device.type} processes"
