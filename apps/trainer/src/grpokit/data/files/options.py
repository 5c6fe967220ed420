"""The command's settings that say which rows to read, under the names of `trl grpo`."""

from dataclasses import dataclass, field
from typing import Any

from grpokit.data.files.decoding import check_encoding


def option(default: object, text: str) -> Any:
    # `grpokit.config` has the same, but imports torch.
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class DataOptions:
    dataset_name: str | None = option(
        None, "A Hub id, a folder, or a JSONL, JSON, CSV, TSV or Parquet file. Default: a generated arithmetic task."
    )
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_encoding: str | None = option(
        None, "The encoding of every CSV, TSV and JSON file, such as cp1252. Default: UTF-8, UTF-16 or UTF-32."
    )
    dataset_train_split: str = option("train", "The split to train on. Default: train.")
    dataset_test_split: str = option("test", "The split to evaluate on, if eval_strategy is set. Default: test.")
    dataset_streaming: bool = option(False, "Read a folder or a Hub dataset as training goes. Needs --max_steps.")
    datasets: str | None = option(
        None,
        "A mixture in place of dataset_name: a JSON list of objects with path, and optionally name, data_dir, "
        "data_files, split, columns, fraction and encoding.",
    )
    streaming: bool = option(False, "Read the mixture as training goes. Needs --max_steps.")
    test_split_size: float | None = option(None, "The share, or the number, of the mixture's rows to hold out.")
    eval_dataset_name: str | None = option(None, "Another dataset or file to evaluate on.")
    prompt_column: str = option("prompt", "The column of prompts. Default: prompt.")
    answer_column: str | None = option(
        None, "The column of right answers, which rewards get as `solution`. Default: solution or answer."
    )
    image_column: str | None = option(
        None, "The column of images: paths from the data file's folder, or bytes. Default: image or images."
    )
    as_chat: bool = option(False, "Send text prompts through the chat template, as a user's message.")
    system_prompt: str | None = option(None, "The system message of every prompt. Implies --as_chat.")

    def __post_init__(self) -> None:
        if self.dataset_encoding is not None:
            check_encoding(self.dataset_encoding, "--dataset_encoding")
