"""A chat reaches the template, the rewards and `rollout_func` without the nulls that Arrow adds to it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, Features, Json, List
from tiny import Recorder, make_tokenizer

from grpokit.cli.job import Job
from grpokit.data.files.loading import load_rows
from grpokit.data.files.single import Reading, read_file
from grpokit.data.prompts import PromptReader, UntokenizedReader
from grpokit.data.rows import prompt_contents
from grpokit.data.streams import preview, whole
from grpokit.rollout.agents.reader import AgentReader


def chat(arguments, **more):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": "1?", **more},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]


CHATS = [chat({"number": 8, "at": {"x": 1}}), chat({"whom": "Io", "at": {"y": 2}}, name="b")]
ROWS = [{"prompt": CHATS[0], "facts": {"a": 1}}, {"prompt": CHATS[1], "facts": {"b": 2}}]
WRITTEN_NULL = [{"prompt": chat({"number": None})}]


def table(rows=ROWS):
    return Dataset(pa.Table.from_pylist(rows))


def read(dataset, kind=PromptReader, **more):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ messages | tojson(sort_keys=true) }}"
    reader = kind(tokenizer=tokenizer, template_kwargs={}, keep_columns=True, max_tokens=None, **more)
    return reader.read(dataset, [(index, 0) for index in range(len(dataset))])


def contents(dataset):
    return [prompt.content for prompt in read(dataset)]


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (PromptReader, {}),
        (UntokenizedReader, {}),
        (AgentReader, {"schemas": {None: []}, "environments": None, "template": None}),
    ],
)
def test_a_dataset_gives_the_prompts_and_tokens_of_a_list(kind, more):
    from_table, from_list = (read(rows, kind, **more) for rows in (table(), ROWS))
    assert [prompt.content for prompt in from_table] == list(prompt_contents(table())) == CHATS
    assert [prompt.token_ids for prompt in from_table] == [prompt.token_ids for prompt in from_list]


def test_content_parts_keep_only_their_own_keys():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "cache": {"for": 5}}]
    prompt = [{"role": "user", "content": parts}]
    assert contents(table([{"prompt": prompt}])) == [prompt]


def test_a_chat_that_is_made_from_another_column_loses_them_too():
    system = {"role": "system", "content": "s"}
    source = table().rename_column("prompt", "messages")

    def with_system(row):
        return {"prompt": [system, *row["messages"]]}

    made = [
        source.map(with_system),
        whole(source.to_iterable_dataset().map(with_system)),
        source.with_transform(lambda batch: {"prompt": [[system, *messages] for messages in batch["messages"]]}),
    ]
    assert [contents(rows) for rows in made] == [[[system, *messages] for messages in CHATS]] * 3
    assert preview(table().to_iterable_dataset())[0]["prompt"] == CHATS[0]


def test_a_chat_that_was_exported_from_arrow_loses_them_too(tmp_path):
    table().to_json(tmp_path / "a.jsonl")
    assert [row["prompt"] for row in load_rows(str(tmp_path / "a.jsonl"), "train", Job())] == CHATS
    assert contents(table().to_list()) == CHATS


def test_a_written_null_stays(tmp_path):
    as_json = Dataset.from_list(WRITTEN_NULL, Features({"prompt": List(Json())}))
    as_json.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.jsonl").write_text(json.dumps(WRITTEN_NULL[0]))
    streamed = load_rows(str(tmp_path / "folder"), "train", Job(dataset_streaming=True))
    for rows in (WRITTEN_NULL, as_json, read_file(tmp_path / "a.parquet", Reading("prompt")), whole(streamed)):
        assert contents(rows) == [WRITTEN_NULL[0]["prompt"]]


@pytest.mark.parametrize("streaming", [False, True])
def test_the_command_reads_parquet_and_saved_datasets_without_them(tmp_path, streaming):
    dataset = table().rename_column("prompt", "Chat")
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        rows = load_rows(str(tmp_path / name), "train", Job(prompt_column="chat", dataset_streaming=streaming))
        assert [row["prompt"] for row in rows] == CHATS


def test_a_map_in_parquet_is_a_dict(tmp_path):
    facts = pa.array([{"a": 1}, {"b": None}], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"prompt": ["a", "b"], "facts": facts}), tmp_path / "a.parquet")
    assert [row["facts"] for row in read_file(tmp_path / "a.parquet", Reading("prompt"))] == [{"a": 1}, {"b": None}]


@pytest.mark.parametrize("streaming", [False, True])
def test_rewards_get_the_chats_as_written_and_other_columns_as_the_dataset_gives_them(make_trainer, streaming):
    reward, rows = Recorder(), table().to_iterable_dataset() if streaming else table()
    make_trainer(reward=reward, rows=rows, max_steps=1, shuffle_dataset=False).train()
    [call] = reward.calls
    assert [call["prompts"][0], call["prompts"][-1]] == CHATS
    assert [call["facts"][0], call["facts"][-1]] == [{"a": 1, "b": None}, {"a": None, "b": 2}]
