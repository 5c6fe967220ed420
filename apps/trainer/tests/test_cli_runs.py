import json
import re
import shutil
from pathlib import Path

import pytest
from command import DATA, command  # noqa: F401
from transformers import AutoModelForCausalLM


def test_auto_starts_afresh_then_resumes_to_the_same_weights(grpokit):
    flags = f"{DATA} --reward_funcs rewards.py:digits --learning_rate 1e-2 --save_steps 1 --output_dir out"
    status, _, err = grpokit(f"{flags} --resume_from_checkpoint auto")
    assert (status, "Resuming" in err) == (0, False), err
    whole, seen = Path("out/model.safetensors").read_bytes(), Path("seen.jsonl").read_text().splitlines()
    assert whole != Path("out/checkpoint-1/model.safetensors").read_bytes()

    shutil.rmtree("out/checkpoint-2")
    for name in ("out/model.safetensors", "seen.jsonl"):
        Path(name).unlink()
    status, _, err = grpokit(f"{flags} --resume_from_checkpoint auto")
    assert (status, "Resuming from out/checkpoint-1, after step 1." in err) == (0, True), err
    assert Path("seen.jsonl").read_text().splitlines() == seen[1:]
    assert Path("out/model.safetensors").read_bytes() == whole


def test_an_earlier_run_is_replaced_only_on_request(grpokit, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    def refusal(more=""):
        before = contents()
        with monkeypatch.context() as patch:
            patch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded the model"))
            status, out, err = grpokit(f"{flags} {more}")
        assert (status, out, contents()) == (2, "", before)
        [message] = err.splitlines()
        assert re.match("grpokit train: error: --output_dir already holds a run.*--overwrite_output_dir", message)
        return message

    flags = f"{DATA} --reward_funcs rewards.py:digits --output_dir out --save_steps 1"
    assert grpokit(flags)[0] == 0
    assert "--resume_from_checkpoint=auto" in refusal()
    assert grpokit(f"{flags} --overwrite_output_dir --max_steps 1 --save_strategy no")[0] == 0
    assert json.loads(Path("out/trainer_state.json").read_text())["global_step"] == 1
    assert list(Path("out").glob("checkpoint-*")) == []
    assert "--resume_from_checkpoint" not in refusal("--resume_from_checkpoint auto")
