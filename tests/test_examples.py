"""The examples and the README's script, on a tiny model."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from apps.trainer.tests.vision import make_vlm
from benchmarks.step_run import make_tokenizer
from benchmarks.workloads import MODELS

ROOT = Path(__file__).parent.parent


@pytest.fixture
def model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Not Qwen2, whose folders always load with Qwen's own tokenizer class.
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS["tiny"] | {"model_type": "llama"}))
    tokenizer = make_tokenizer(4096)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}t1"
    model.generation_config.eos_token_id = list(range(3800, 4096))
    model.save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    return "tiny"


@pytest.fixture
def run(model_folder, monkeypatch):
    def run(name, *arguments, model=model_folder):
        monkeypatch.setattr(sys, "argv", [name, model, *arguments])
        return runpy.run_path(str(ROOT / "examples" / name))

    return run


@pytest.fixture
def few_words(model_folder):
    """Replace the model by one that knows so few words that it is sometimes right."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["so", "1", "2", "3", "<end>"])}, "so"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template="so").save_pretrained("tiny")
    config = AutoConfig.for_model(**MODELS["tiny"] | {"model_type": "llama", "vocab_size": 5, "eos_token_id": 4})
    AutoModelForCausalLM.from_config(config).save_pretrained("tiny")


def has_trained_adapter(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def has_moved(folder):
    before, after = (AutoModelForCausalLM.from_pretrained(path).model.norm.weight for path in ("tiny", folder))
    return not torch.equal(before, after)


def test_short_answers(run):
    run("short_answers.py", "2")
    assert has_trained_adapter("grpokit-output/short-answers")


def test_lora_on_word_problems(run, few_words):
    rows = [{"question": f"What is {i} + 1?", "answer": f"Add one.\n#### {i + 1}"} for i in range(3)]
    Path("problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("lora_gsm8k.py", "1", "problems.jsonl")
    assert has_trained_adapter("grpokit-output/gsm8k")


def test_a_reward_model(run):
    AutoModelForSequenceClassification.from_pretrained("tiny", num_labels=1).save_pretrained("judge")
    make_tokenizer(4096).save_pretrained("judge")
    run("reward_model.py", "2", "judge")
    assert has_moved("grpokit-output/reward-model")


def test_a_custom_objective(run):
    run("custom_objective.py", "2")
    assert has_moved("grpokit-output/custom")


def test_the_plain_loop_is_short_and_learns(run, few_words):
    history = run("plain_loop.py", "12", "3e-3")["history"]
    assert min(history[-3:]) > history[0] + 0.2
    assert len((ROOT / "examples/plain_loop.py").read_text().splitlines()) < 80


def test_the_readme_script_trains(model_folder):
    [script] = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    scope = {}
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder), scope)
    assert scope["trainer"].state.log_history[-1]["step"] > 0


@pytest.mark.slow
def test_counting_shapes(run, capsys):
    for part in make_vlm("idefics3"):
        part.save_pretrained("vision")
    run("count_shapes.py", "1", "2", model="vision")
    assert "Accuracy on 2 held-out pictures" in capsys.readouterr().out
    assert Path("grpokit-output/count-shapes/adapter_model.safetensors").exists()
