"""No token is stored, and no prompt or file of the user's is uploaded."""

import shutil
import zipfile
from concurrent.futures import Future
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi
from peft import AutoPeftModelForCausalLM, LoraConfig
from tiny import WORDS, flat, make_model
from transformers import AutoModelForCausalLM

TOKEN = "hf_" + "notreal" * 4
PROMPT = "a b c d e f g h i j"
RUN = {"rows": [{"prompt": PROMPT}] * 4, "max_steps": 3, "num_iterations": 2, "log_completions": True}
RUN |= {"save_strategy": "steps", "save_steps": 1, "hub_token": TOKEN}


@pytest.fixture
def hub(monkeypatch):
    """The files of a mock repository."""
    files = {}

    def upload_folder(api, *, folder_path, token, run_as_future, path_in_repo="", **_):
        assert token == TOKEN
        for path in Path(folder_path).rglob("*"):
            if path.is_file():
                files[Path(path_in_repo, path.relative_to(folder_path)).as_posix()] = path.read_bytes()
        (done := Future()).set_result("commit")
        return done if run_as_future else "commit"

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(HfApi, "create_repo", lambda api, name, **_: SimpleNamespace(repo_id=f"me/{name}"))
    return files


def unpacked(content):
    if not zipfile.is_zipfile(BytesIO(content)):
        return content
    archive = zipfile.ZipFile(BytesIO(content))
    return b"".join(map(archive.read, archive.namelist()))


def test_no_stored_file_holds_a_token(make_trainer, model_folder, tmp_path):
    trainer = make_trainer(model_folder, model_init_kwargs={"token": TOKEN}, **RUN)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert sum(path.name == "training_args.bin" for path in files) == 4
    assert [path for path in files if TOKEN.encode() in unpacked(path.read_bytes())] == []
    assert trainer.args.hub_token == TOKEN


@pytest.mark.parametrize("strategy", [None, "every_save", "checkpoint", "all_checkpoints"])
def test_an_upload_holds_the_model_and_nothing_private(make_trainer, hub, tmp_path, strategy):
    (run := tmp_path / "run").mkdir()
    for name in ("README.md", "data.csv", ".env"):
        (run / name).write_text(PROMPT)
    trainer = make_trainer(**RUN, **{"push_to_hub": True, "hub_strategy": strategy} if strategy else {})
    trainer.train()
    assert ("model.safetensors" in hub) == bool(strategy)
    assert trainer.push_to_hub(dataset_name="me/sums") == "commit"

    ids = ", ".join(str(WORDS.index(letter)) for letter in PROMPT)
    assert ids in (run / "checkpoint-3/grpokit_state.json").read_text()
    assert list((run / "completions").iterdir())
    for secret in (TOKEN, PROMPT, ids):
        assert [name for name, content in hub.items() if secret.encode() in unpacked(content)] == []
    assert [name for name in hub if name.endswith((".parquet", ".html", ".jsonl"))] == []
    assert b"me/sums" in hub["README.md"]
    assert (run / "README.md").read_text() == PROMPT

    for name, content in hub.items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(content)
    assert torch.equal(flat(AutoModelForCausalLM.from_pretrained(tmp_path / "clone")), flat(trainer.model))
    if place := {"checkpoint": "last-checkpoint", "all_checkpoints": "checkpoint-3"}.get(strategy):
        resumed = make_trainer(**RUN | {"max_steps": 4}, output_dir=str(tmp_path / "again"))
        assert resumed.train(tmp_path / "clone" / place).global_step == 4


def test_an_adapter_on_a_base_of_its_own_loads_from_its_repository(make_trainer, hub, tmp_path, monkeypatch):
    adapter = LoraConfig(task_type="CAUSAL_LM")
    trainer = make_trainer(make_model("llama"), peft_config=adapter, hub_token=TOKEN, use_cpu=True, max_steps=2)
    trainer.train()
    trainer.push_to_hub()
    shutil.rmtree(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    Path("me/run").mkdir(parents=True)  # A folder of the repository's name stands in for it.
    for name, content in hub.items():
        Path("me/run", name).write_bytes(content)
    ids = torch.tensor([[5, 6, 7]])
    for loader in (AutoModelForCausalLM, AutoPeftModelForCausalLM):
        torch.testing.assert_close(loader.from_pretrained("me/run")(ids).logits, trainer.model(ids).logits)


@pytest.mark.parametrize("method", ["save_model", "_save"])
def test_what_a_subclass_saves_is_uploaded(make_trainer, hub, tmp_path, method):
    trainer = make_trainer(hub_token=TOKEN)
    (tmp_path / "run/data.csv").write_text(PROMPT)
    setattr(trainer, method, lambda folder=tmp_path / "run", **_: trainer.model.save_pretrained(folder))
    trainer.push_to_hub()
    assert set(hub) == {"README.md", "config.json", "generation_config.json", "model.safetensors"}
