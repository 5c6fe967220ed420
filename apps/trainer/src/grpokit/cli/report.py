"""`grpokit report`: write one HTML page for some runs. Nothing here imports torch, transformers or datasets."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from grpokit.errors import UsageError, as_usage_errors
from grpokit.escaping import escaped
from grpokit.reporting.html import page


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. The form is: grpokit report RUN... [--output FILE]")


def report(argv: Sequence[str]) -> None:
    parser = _Parser(prog="grpokit report", description="Write one HTML page about these runs.", allow_abbrev=False)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="A run's output_dir. Several runs overlay.")
    parser.add_argument("--output", "-o", metavar="FILE", default=page.NAME, help=f"Default: {page.NAME}.")
    flags = parser.parse_intermixed_args(argv)
    with as_usage_errors():
        paths = [Path(run).expanduser() for run in flags.runs]
        output = Path(flags.output).expanduser()
        if not output.parent.is_dir():
            raise UsageError(f"--output {output} is in a folder that does not exist. Create it, or choose another.")
        try:
            page.write(paths, output)
        except FileExistsError as error:
            raise UsageError(f"{error} Name another file with --output.") from error
    print(escaped(f"The report is {output.resolve()}"))
