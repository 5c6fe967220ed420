"""Put runs, the page's script and plotly.js into one file that needs no network."""

import functools
import json
import os
import secrets
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from string import Template

from grpokit.reporting.html import log, runs

NAME = "report.html"
PRIVATE_NAME = f"_{NAME}"  # The page quotes prompts, so in a run that is uploaded it is marked as private.

_START = b'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="grpokit report">\n'


def write(paths: Sequence[Path], output: Path) -> None:
    """Raises ValueError or OSError."""
    data = [{"name": name, **runs.load(path)} for name, path in zip(_names(paths), paths, strict=True)]
    if output.exists() and not is_report(output):
        raise FileExistsError(f"{output} exists and is not a grpokit report, so it is left alone.")
    nonce = secrets.token_hex(16)
    # Without a "<", no text can end the element that holds it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    body = Template(_asset("page.html")).substitute(nonce=nonce, style=_asset("page.css"), data=text)
    own = "\n".join(map(_asset, ("page.js", "charts.js", "groups.js"))).encode()
    scripts = (_plotly(), own)
    opening = f'<script nonce="{nonce}">\n'.encode()
    with log.replacing(output) as file:
        file.writelines((_START, body.encode()))
        for script in scripts:
            file.writelines((opening, script, b"\n</script>\n"))


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_START)) == _START


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    parts = []
    for path in paths:
        path = Path(os.path.abspath(path))
        if path.name in (log.NAME, runs.STATE):
            path = path.parent
        parts.append(path.parts)
    for depth in range(1, max(map(len, parts)) + 1):
        names = [Path(*one[-depth:]).as_posix() for one in parts]
        if len(set(names)) == len(set(parts)):
            break
    return names


@functools.cache
def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _plotly() -> bytes:
    """With its licence notices. The package is found and not imported, which would take longer than all the rest."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("The report draws with plotly, which is not installed. Run `pip install plotly`.")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
