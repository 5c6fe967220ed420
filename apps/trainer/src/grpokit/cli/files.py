"""Read a file of prompts as people save it. Nothing here imports torch."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from grpokit.cli.columns import Record, listing, plain_name, plain_names, require_column
from grpokit.cli.decoding import decode
from grpokit.cli.errors import FileError, UsageError
from grpokit.cli.json_rows import read_json
from grpokit.cli.table_rows import read_table
from grpokit.data import limits
from grpokit.data.prompt_shape import prompt_fault
from grpokit.escaping import notify

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_file(path: Path, prompt_column: str) -> list[Record]:
    """The rows that are not blank, under trimmed, lower-case column names. Each has a sound prompt."""
    prompt = plain_name(prompt_column)
    rows: list[Record] = []
    columns, lacking = _Columns(path), None
    with closing(_numbered_rows(path, prompt_column)) as numbered:
        for line, found in numbered:
            if all(value is None or (isinstance(value, str) and not value.strip()) for value in found.values()):
                continue
            if fault := limits.size_or_text_fault(found):
                raise FileError(path, line, fault)
            row = columns.renamed(found, line)
            if prompt not in row:
                lacking = lacking or line
            elif fault := prompt_fault(row[prompt]):
                raise FileError(path, line, f"the prompt {fault}. Fix or remove that row.")
            if lacking and prompt in columns.spellings:
                raise FileError(path, lacking, f"the row has no {prompt_column!r}. Add it, or remove that row.")
            rows.append(row)
    if not rows:
        raise UsageError(f"{path} has no rows. Add at least one prompt.")
    require_column(prompt, "--prompt_column", columns.spellings, str(path))
    others = (name for plain, name in columns.spellings.items() if plain not in (prompt, "answer", "solution"))
    if lowered := [name.strip() for name in others if name != name.lower()]:
        notify(f"{path}: these column names are read in lower case: {listing(lowered)}.")
    return rows


def _numbered_rows(path: Path, prompt_column: str) -> Generator[tuple[int, Record], None, None]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"{path} is not a kind of file that grpokit reads. Save it as one of: {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        from grpokit.cli.parquet_rows import read_parquet  # Only this format waits for pyarrow to load.

        yield from read_parquet(path)
        return
    try:
        text = decode(path.read_bytes(), path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if text.startswith("```"):
        raise FileError(path, 1, "this is a Markdown fence, as copied from a chat. Remove it, and the one at the end.")
    yield from read_table(text, path, prompt_column) if suffix in (".csv", ".tsv") else read_json(text, path)


class _Columns:
    def __init__(self, path: Path) -> None:
        self.spellings: dict[str, str] = {}  # the first of each plain name
        self._path = path
        self._plain: dict[tuple[str, ...], list[str]] = {}

    def renamed(self, row: Record, line: int) -> Record:
        if (names := tuple(row)) not in self._plain:
            self._plain[names] = plain_names(names, self._path, line)
            for plain, name in zip(self._plain[names], names, strict=True):
                self.spellings.setdefault(plain, name)
            if len(self.spellings) > limits.COLUMNS:
                raise FileError(self._path, line, limits.TOO_MANY_COLUMNS)
        return dict(zip(self._plain[names], row.values(), strict=True))
