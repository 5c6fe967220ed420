import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpokit.data import limits
from grpokit.data.files import decoding
from grpokit.data.files.single import Reading, read_file
from grpokit.data.prompt_shape import prompt_fault
from grpokit.data.rows import check_dataset
from grpokit.errors import UsageError

ROWS = [{"prompt": "Café, 1;2\nor 3?", "answer": "007"}, {"prompt": "NA", "answer": "1/2"}]
BODY = '"Café, 1;2\nor 3?",007\nNA,1/2\n'
CSV = f"prompt,answer\n{BODY}"
LINES = ['{"prompt": "Café, 1;2\\nor 3?", "answer": "007"}', '{"prompt": "NA", "answer": "1/2"}']


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, encoding=None):
        if isinstance(content, pa.Table):
            pq.write_table(content, tmp_path / name, row_group_size=2)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_file(tmp_path / name, Reading("prompt", encoding)))

    return write_and_read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.csv", CSV),
        ("windows.CSV", CSV.replace("\n", "\r\n") + "\x1a"),
        ("mac.csv", CSV.replace("\n", "\r")),
        ("titled.csv", f"My prompts,\n\n{CSV},\n\n"),
        ("title_has_the_word.csv", f'Prompt,\nprompt list; 12" wide\n{CSV}'),
        ("title_in_other_delimiter.csv", f"prompt;;\n\n{CSV}"),
        ("names.csv", f'" PROMPT\xa0",Answer \n{BODY}'),
        ("typed.csv", 'prompt, answer\n"Café, 1;2\nor 3?", "007"\nNA, 1/2\n'),
        ("indexed.csv", ',prompt,,answer\n0,"Café, 1;2\nor 3?",,007\n1,NA,,1/2\n'),
        ("semicolons.csv", ' prompt ;answer;\n"Café, 1;2\nor 3?";007;\nNA;1/2;\n'),
        ("declared.csv", 'sep=~\r\nprompt~answer\n"Café, 1;2\nor 3?"~007\nNA~1/2\n'),
        ("declared_semicolons.csv", '"sep=;"\nprompt;answer\n"Café, 1;2\nor 3?";007\nNA;1/2\n'),
        ("tabs.tsv", 'prompt\tanswer\n"Café, 1;2\nor 3?"\t007\nNA\t1/2'),
        ("lines.jsonl", "\r\n\r\n".join(LINES)),
        ("names.jsonl", f'{LINES[0]}\n{{" Answer": "1/2", "PROMPT ": "NA"}}'),
        ("blanks.jsonl", f'{{}}\n{LINES[0]}\nnull\n{{"prompt": " ", "answer": null}}\n{LINES[1]}'),
        ("lines.json", "\n".join(LINES) + "\n"),
        ("list.json", "[\n" + ",\nnull, {},\n".join(LINES) + "\n]"),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(read, monkeypatch, name, text):
    for size in (decoding.CHUNK_BYTES, 4, 5, 7):
        monkeypatch.setattr(decoding, "CHUNK_BYTES", size)
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
            assert read(name, text.encode(encoding)) == ROWS, encoding
        assert read(name, text.encode("cp1252"), "cp1252") == read(name, text.encode("utf-8-sig"), "utf-8") == ROWS


@pytest.mark.parametrize(("text", "encoding"), [("Сколько?", "cp1251"), ("Café", "cp1252"), ("いくつ", "shift_jis")])
def test_an_encoding_other_than_unicode_is_never_guessed(read, text, encoding):
    content = f"prompt\nplain\n{text}\n".encode(encoding)
    with pytest.raises(UsageError, match=r"line 3: the text is not valid utf-8.*--dataset_encoding"):
        read("a.csv", content)
    assert read("a.csv", content, encoding) == [{"prompt": "plain"}, {"prompt": text}]


@pytest.mark.parametrize("size", [4, 5, 7, 64])
def test_a_chunk_may_end_anywhere(read, monkeypatch, size):
    monkeypatch.setattr(decoding, "CHUNK_BYTES", size)
    rows = [{"prompt": "😀" * i + "a", "x": [-1.5e-7, True, None, {"k": 10**i}]} for i in range(20)]
    assert read("a.json", json.dumps(rows)) == read("a.json", json.dumps(rows, indent=1)) == rows
    with pytest.raises(UsageError, match=r"line 1: .* at line 1, column 163\)"):
        read("a.json", "[" + '{"prompt": "a"}, ' * 9 + '{"prompt"}]'.replace('"prompt"', '"promp"'))
    for ending in ("\r\n", "\r"):
        with pytest.raises(UsageError, match="line 42: the text is not valid"):
            read("a.csv", ("prompt" + f"{ending}é" * 40 + ending).encode() + b"\xe9!")


def test_parquet_gives_the_same_rows(read):
    columns = {"Prompt ": [None, ROWS[0]["prompt"], " ", "NA"], "ANSWER": ["", "007", None, "1/2"]}
    assert read("a.parquet", pa.table(columns | {"__index_level_0__": [4, 5, 6, 7]})) == ROWS
    table = pa.table({"prompt": ["a", None], "score": [math.nan, math.nan]})
    assert read("a.parquet", table) == [{"prompt": "a", "score": None}]


def test_joined_files_may_each_start_with_a_byte_order_mark(read):
    assert read("a.jsonl", "".join(f"\ufeff{line}\n" for line in LINES)) == ROWS


def test_cells_keep_their_spaces_and_may_hold_the_word_prompt(read):
    rows = read("a.csv", 'prompt,answer\n  indented, 4 \nQuick?,prompt\n"Fill in\nprompt,x,y\n",2\n')
    assert [[*row.values()] for row in rows] == [
        ["  indented", " 4 "],
        ["Quick?", "prompt"],
        ["Fill in\nprompt,x,y\n", "2"],
    ]


def test_each_guess_is_announced(read, capsys):
    assert read("a.csv", CSV) == read("a.csv", f"sep=,\n\nPrompt,Answer\n{BODY}") == ROWS
    assert capsys.readouterr().err == ""
    assert read("a.csv", "Title\nprompt,Level\nCafé,1\n") == [{"prompt": "Café", "level": "1"}]
    title, case = capsys.readouterr().err.splitlines()
    assert "line 2 is the header" in title
    assert "lower case: Level" in case


OK = '{"prompt": "a"}\n'
BAD_UTF8 = pa.array([b"a", b"b", b"c", b"\xff"]).view(pa.string())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", OK + '{"prompt": \n' + OK, "line 2: this is not valid JSON"),
        ("a.jsonl", OK + '{"prompt": "cut', r"line 2: this is not valid JSON \(Unterminated.*line 2, column 12"),
        ("a.jsonl", OK + '"b"\n', "line 2: a row must be an object"),
        ("a.jsonl", OK + "0\n", "line 2: a row must be an object"),
        ("a.jsonl", "\n{}", "has no rows"),
        ("a.jsonl", f"```json\n{OK}```", "line 1: this is a Markdown fence"),
        ("a.jsonl", OK + '{"prompt": "a", "prompt": "b"}', "line 2: an object has the key 'prompt' twice"),
        ("a.jsonl", OK + '{"prompt": "a", "x": [{"k": 1, "k": 2}]}', "line 2: an object has the key 'k' twice"),
        ("a.jsonl", OK + '{"prompt": "a", "Prompt ": "b"}', "line 2: two columns are named 'prompt' and 'Prompt '"),
        ("a.jsonl", OK + '{"prompt": "a", "x": NaN}', "line 2: NaN is not a finite number. Write null"),
        ("a.jsonl", OK + '{"prompt": "a", "x": -1e999}', "line 2: -1e999 is not a finite number"),
        ("a.jsonl", OK + '{"prompt": "a", "x": ' + "9" * 5000 + "}", "line 2: a number has too many digits"),
        ("a.jsonl", OK + r'{"prompt": "a\ud83d"}', r"line 2: '\\ud83d' is half of a character"),
        ("a.jsonl", OK + r'{"prompt": "a", "x": [{"\udc00": 1}]}', "line 2: .* is half of a character"),
        ("a.jsonl", OK + '\n{"prompt": " ", "answer": "1"}', "line 3: the prompt is empty"),
        ("a.jsonl", OK + '{"prompt": 12}', "line 2: the prompt is 12, where text"),
        ("a.jsonl", OK + '{"prompt": ["a"]}', "line 2: the prompt is a list, but not of messages"),
        ("a.jsonl", OK + '{"prompt": [{"role": "user", "content": 1}]}', "line 2: .* no text as its 'content'"),
        ("a.jsonl", OK + '{"promt": "b"}', "line 2: the row has no 'prompt'"),
        ("a.jsonl", '{"promt": "b"}\n' + OK, "line 1: the row has no 'prompt'"),
        ("a.json", '{"rows": [{"prompt": "a"}]}', "no column 'prompt'. Set --prompt_column to one of: rows"),
        ("a.json", f'[\n{OK},\n{{"prompt": null,\n"answer": 1}}]', "line 4: the prompt is empty"),
        ("a.json", f"[\n{OK}{OK}]", "line 3: a comma or the list's ] is missing"),
        ("a.json", f"\n[{OK},{OK}", "line 2: the list that opens here has no end"),
        ("a.csv", "prompt,answer\nok,1\n1, 2 or 3?,4\n", "line 3: the row has 3 cells"),
        ("a.csv", 'Title\nprompt,answer\n"a\nb",1\nok\n', "line 5: the row has 1 cells"),
        ("a.csv", 'prompt,answer\n"open,1\nnext,2\n', "line 2: .*Close each quoted cell"),
        ("a.csv", "prompt,answer\nok,1\n,2\n", "line 3: the prompt is empty"),
        ("a.csv", "prompt,a,a\n1,2,3\n", "line 1: two columns are named 'a'"),
        ("a.csv", "prompt,Answer,answer\n1,2,3\n", "line 1: two columns are named 'Answer' and 'answer'"),
        ("a.csv", "prompt,,answer\n1,2,3\n", "line 2: column 2 has text, but no name"),
        ("a.csv", "Export,prompt\nprompt,answer\na,1\n", "line 2: this line or line 1 could be the header"),
        ("a.csv", "Of,prompt\nBy,me\n\nprompt,answer\na,1\n", "line 4: this line or line 1 could be the header"),
        ("a.csv", "Prompt\nprompt\na\n", "line 2: this looks like a second header"),
        ("a.csv", "prompt,answer\na,1\n\ufeffprompt,answer\nb,2\n", "line 3: this looks like a second header"),
        ("a.csv", "question,answer\n1,2\n", "line 1: .*starts with 'question,answer'.*--prompt_column"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", "prompt\né\n".encode() + b"\xe9\n", "line 3: the text is not valid utf-8"),
        ("a.csv", b"\xef\xbb\xbfprompt\r\na\r\n\xe9", "line 3: the text is not valid utf-8"),
        ("a.csv", "prompt\n\u010a\nb".encode("utf-16")[:-1], "line 3: the text is not valid utf-16"),
        ("a.csv", b"PK\x03\x04\x14\x00\x00", "line 1: a zero byte shows that this is not text"),
        ("a.parquet", "text", "not a readable Parquet file"),
        ("a.parquet", pa.table({"prompt": ["a", "b", None], "n": [1, 2, 3]}), "row 3: the prompt is empty"),
        ("a.parquet", pa.table({"prompt": [b"a"]}), "row 1: the prompt is b'a', where text"),
        ("a.parquet", pa.table({"prompt": BAD_UTF8}), "row 4: a value cannot be read"),
        ("a.parquet", pa.table([["a"], ["b"]], ["prompt", "prompt"]), "two columns are named 'prompt'"),
        ("a.parquet", pa.table({"prompt": pa.array([], pa.string())}), "has no rows"),
        ("a.xlsx", "PK", "Save it as one of"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(read, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    "prompt", [None, "", [], 1, {"role": "user"}, ["a"], [{"content": "a"}], [{"role": "user", "content": None}]]
)
def test_a_prompt_that_the_trainer_refuses_is_refused_in_the_file(prompt):
    with pytest.raises(ValueError, match="The prompt in row 0"):
        check_dataset([{"prompt": prompt}], "rows")
    assert prompt_fault(prompt)


def test_chats_with_tool_calls_and_parts_are_read(read):
    chat = [{"role": "user", "content": [{"type": "text", "text": "😀"}]}, {"role": "assistant", "tool_calls": [{}]}]
    assert read("a.jsonl", json.dumps({"prompt": chat})) == [{"prompt": chat}]


def saved(suffix, rows):
    if suffix == "parquet":
        return pa.Table.from_pylist(rows)
    if suffix == "csv":
        return "\n".join(",".join(cells) for cells in [rows[0], *(row.values() for row in rows)])
    return json.dumps(rows).replace("}, {", "},\n{") if suffix == "json" else "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("suffix", "place"), [("jsonl", "line 41"), ("json", "line 41"), ("csv", "line 42"), ("parquet", "row 41")]
)
def test_the_size_limit_is_on_a_row_and_not_on_the_file(read, monkeypatch, suffix, place):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    rows = [{"prompt": "a" * (24 * i + 1), "n": str(i)} for i in range(40)]
    assert read(f"a.{suffix}", saved(suffix, rows)) == rows
    for size in (501, 700, 50_000):
        with pytest.raises(UsageError, match=f"{place}: the row is over the limit"):
            read(f"a.{suffix}", saved(suffix, [*rows, {"prompt": "a" * size, "n": "1" * size}]))


def test_an_oversized_row_is_refused_without_reading_to_its_end(read, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    with pytest.raises(UsageError, match="line 1: the row is over the limit"):
        read("a.jsonl", '{"prompt": "a", "x": [' + "1," * decoding.CHUNK_BYTES + "NaN]}")
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *_, **__: pytest.fail("unpacked the rows"))
    with pytest.raises(UsageError, match="row 1: the row is over the limit"):
        read("a.parquet", pa.table({"prompt": ["a"], "x": [[0] * 2000]}))


def test_a_row_of_a_table_has_a_limit_of_lines(read, monkeypatch):
    monkeypatch.setattr(limits, "ROW_LINES", 3)
    assert read("a.csv", "prompt\n" + '"a\nb\nc"\n' * 2) == [{"prompt": "a\nb\nc"}] * 2
    with pytest.raises(UsageError, match=r"line 3: the row is over the limit of .* lines"):
        read("a.csv", 'prompt\na\n"a\nb\nc\nd"\n')


def test_a_prompt_of_ten_million_characters_is_read(read):
    rows = [{"prompt": "a" * 10**7}]
    assert all(read(f"a.{suffix}", saved(suffix, rows)) == rows for suffix in ("jsonl", "csv", "parquet"))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_nesting_is_read_up_to_its_limit(read, suffix):
    value = 1
    for _ in range(limits.DEPTH - 1):
        value = {"x": value}
    assert read(f"a.{suffix}", saved(suffix, [{"prompt": "a", "x": value}]))[0]["x"] == value
    with pytest.raises(UsageError, match="1: the nesting is over the limit of 64 levels"):
        read(f"a.{suffix}", saved(suffix, [{"prompt": "a", "x": {"x": value}}]))


def test_nesting_past_pythons_own_limit_gets_the_same_message(read):
    with pytest.raises(UsageError, match="line 2: the nesting is over the limit"):
        read("a.jsonl", OK + '{"prompt": ' + "[" * 10**6)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_columns_are_read_up_to_their_limit(read, suffix):
    row = {"prompt": "a"} | {f"c{i}": "1" for i in range(limits.COLUMNS - 1)}
    assert read(f"a.{suffix}", saved(suffix, [row])) == [row]
    with pytest.raises(UsageError, match="1: there are more columns than the limit of 1,000"):
        read(f"a.{suffix}", saved(suffix, [row | {"more": "1"}]))


def test_columns_are_counted_over_all_rows(read):
    with pytest.raises(UsageError, match="line 1000: there are more columns"):
        read("a.jsonl", saved("jsonl", [{"prompt": "a", f"c{i}": 1} for i in range(2000)]))
