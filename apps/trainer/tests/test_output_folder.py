"""A run's folder belongs to one run, loses none of the user's files, and a failed save loses no training."""

import errno
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from command import DATA, command  # noqa: F401
from tiny import Recorder, flat, make_model
from transformers import AutoModelForCausalLM, PreTrainedModel

DIGITS = f"{DATA} --reward_funcs rewards.py:digits"
HOLD = "import sys; from pathlib import Path; from grpokit.checkpoint.lock import lock_folder as lock\n"
HOLD += "held = lock(Path(sys.argv[1])); print(flush=True); sys.stdin.read()"


@contextmanager
def another_process_in(folder):
    """Gives whether that process got the folder."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", HOLD, folder], **pipes) as process:
        yield process.stdout.readline() != b""


def is_free(folder):
    with another_process_in(folder) as got_it:
        return got_it


def test_a_folder_that_another_process_trains_in_is_refused_until_that_ends(make_trainer, tmp_path):
    reward = Recorder()
    with another_process_in(tmp_path / "run"), pytest.raises(ValueError, match="in use by a run in another process"):
        make_trainer(reward=reward, overwrite_output_dir=True).train()
    assert not reward.calls
    make_trainer().train()


def test_the_folder_stays_taken_until_the_model_is_saved(make_trainer, tmp_path):
    trainer = make_trainer()
    trainer.train()
    assert not is_free(tmp_path / "run")
    trainer.save_model()
    assert is_free(tmp_path / "run")


def test_commands_that_start_together_get_a_folder_each(grpokit):
    with another_process_in("grpokit-output/run-1"):
        assert grpokit(DIGITS)[0] == 0
        status, _, err = grpokit(f"{DIGITS} --output_dir grpokit-output/run-1")
    assert Path("grpokit-output/run-2/model.safetensors").exists()
    assert (status, "in use" in err) == (2, True)


def test_two_trainers_of_one_process_keep_both_models(make_trainer, tmp_path):
    first, second = make_trainer(), make_trainer(seed=1)
    for call in (first.train, second.train, first.save_model, second.save_model):
        call()
    (tmp_path / "run/_replaced-1/config.json").write_bytes((tmp_path / "run/config.json").read_bytes())
    for trainer, folder in ((first, "run/_replaced-1"), (second, "run")):
        assert torch.equal(flat(AutoModelForCausalLM.from_pretrained(tmp_path / folder)), flat(trainer.model.cpu()))


@pytest.mark.parametrize("flags", ["", "--overwrite_output_dir"])
def test_a_config_json_of_the_users_is_refused_before_training(grpokit, flags):
    Path("config.json").write_text('{"mine": 1}')
    status, _, err = grpokit(f"{DIGITS} --output_dir . {flags}")
    assert (status, "config.json of yours" in err) == (2, True)
    assert Path("config.json").read_text() == '{"mine": 1}'
    assert not Path("seen.jsonl").exists()


def test_the_users_other_files_survive(grpokit):
    names = ["README.md", "report.html", "tokenizer.json", "generation_config.json", "trace.json"]
    for name in names:
        Path(name).write_text(f"my {name}")
    assert grpokit(f"{DIGITS} --output_dir .")[0] == 0
    kept = {path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert {f"my {name}".encode() for name in names} <= kept
    assert Path("README.md").read_text() == "my README.md"


def test_a_folder_that_cannot_be_written_to_is_refused_before_training(make_trainer, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="which is a file"):
        make_trainer(output_dir=str(tmp_path / "file/run"))
    reward = Recorder()
    trainer = make_trainer(reward=reward)
    monkeypatch.setattr(os, "access", lambda *_: False)  # The tests may run as root.
    with pytest.raises(ValueError, match="is read-only"):
        trainer.train()
    assert not reward.calls


@pytest.fixture
def full_disk(monkeypatch, tmp_path):
    """Models cannot be written to a folder named run."""
    save = PreTrainedModel.save_pretrained

    def fill(model, folder, **options):
        if "run" in Path(folder).parts:
            (Path(folder) / "model.safetensors").write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(model, folder, **options)

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", fill)


@pytest.mark.parametrize("strategy", ["no", "steps"])
def test_a_failed_last_save_keeps_the_model_elsewhere(make_trainer, tmp_path, full_disk, strategy):
    trainer = make_trainer(save_strategy=strategy)
    with pytest.raises(OSError, match=r"could not be written to .*No space left") as caught:
        trainer.train(), trainer.save_model()
    spare = re.search(r"The trained model is in (\S+) instead", str(caught.value))[1]
    assert torch.equal(flat(AutoModelForCausalLM.from_pretrained(spare)), flat(trainer.model))
    assert not torch.equal(flat(trainer.model), flat(make_model()))
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_the_command_says_so_without_a_traceback(grpokit, full_disk):
    status, _, err = grpokit(f"{DIGITS} --output_dir run")
    assert (status, "The trained model is in" in err, "Traceback" in err) == (1, True, False)


def test_a_model_card_is_left_alone_once_it_is_edited(make_trainer, tmp_path):
    trainer, card = make_trainer(), tmp_path / "run/README.md"
    trainer.save_model()
    trainer.train()
    trainer.save_model()
    assert "| steps | 1 |" in card.read_text()
    card.write_text(card.read_text() + "My notes")
    trainer.save_model()
    assert card.read_text().endswith("My notes")
