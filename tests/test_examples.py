"""The examples and the README's script, on a tiny model."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.step_run import make_tokenizer
from benchmarks.workloads import MODELS

ROOT = Path(__file__).parent.parent


@pytest.fixture
def model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Not Qwen2, whose folders always load with Qwen's own tokenizer class.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS["tiny"] | {"model_type": "llama"}))
    tokenizer = make_tokenizer(4096)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}t1"
    model.generation_config.eos_token_id = list(range(3800, 4096))
    model.save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    return "tiny"


def test_short_answers_saves_a_trained_adapter(model_folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["short_answers.py", model_folder, "2"])
    runpy.run_path(str(ROOT / "examples" / "short_answers.py"))
    model = AutoModelForCausalLM.from_pretrained("grpokit-output/short-answers")
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_the_readme_script_trains(model_folder):
    [script] = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    scope = {}
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder), scope)
    assert scope["trainer"].state.log_history[-1]["step"] > 0
