import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpokit.cli.errors import UsageError
from grpokit.cli.files import read_file

ROWS = [{"prompt": "Café, 1;2\nor 3?", "answer": "007"}, {"prompt": "NA", "answer": "1/2"}]
CSV = 'prompt,answer\n"Café, 1;2\nor 3?",007\nNA,1/2\n'
LINES = ['{"prompt": "Café, 1;2\\nor 3?", "answer": "007"}', '{"prompt": "NA", "answer": "1/2"}']


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.csv", CSV),
        ("windows.CSV", CSV.replace("\n", "\r\n")),
        ("titled.csv", f"My prompts,\n\n{CSV},\n\n"),
        ("semicolons.csv", ' prompt ;answer;\n"Café, 1;2\nor 3?";007;\nNA;1/2;\n'),
        ("tabs.tsv", 'prompt\tanswer\n"Café, 1;2\nor 3?"\t007\nNA\t1/2'),
        ("lines.jsonl", "\r\n\r\n".join(LINES)),
        ("lines.json", "\n".join(LINES) + "\n"),
        ("list.json", "[\n" + ",\n".join(LINES) + "\n]"),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_file(tmp_path / name, "prompt") == ROWS


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert read_file(tmp_path / "rows.parquet", "prompt") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": \n', "line 3: this is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n"b"\n', "line 2: a row must be an object"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.csv", b"prompt,answer\nok,1\n1, 2 or 3?,4\n", "line 3: the row has 3 cells"),
        ("a.csv", b"prompt,answer\nok\n", "line 2: the row has 1 cells"),
        ("a.csv", b'prompt,answer\n"open,1\nnext,2\n', "Close each quoted cell"),
        ("a.csv", b"prompt,a,a\n1,2,3\n", "two columns are named 'a'"),
        ("a.csv", b"question,answer\n1,2\n", "starts with 'question,answer'.*--prompt_column"),
        ("a.csv", "prompt\né\n".encode() + b"\xe9\n", "line 3: the text is not valid utf-8"),
        ("a.parquet", b"text", "not a readable Parquet file"),
        ("a.xlsx", b"PK", "Save it as one of"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read_file(tmp_path / name, "prompt")
