"""A model folder's own code runs with `trust_remote_code`, never without it, and nobody is asked."""

import json
import sys
from pathlib import Path

import pytest
from command import DATA, command  # noqa: F401
from tiny import make_model, make_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

CODE = """
import transformers

open("ran", "w").close()

class Config(transformers.LlamaConfig):
    model_type = "homemade"

class Policy(transformers.LlamaForCausalLM):
    config_class = Config

class Judge(transformers.LlamaForSequenceClassification):
    config_class = Config

    def __init__(self, config):
        super().__init__(transformers.LlamaConfig.from_dict(config.to_dict() | {"model_type": "llama"}))

class Tokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""
CLASSES = {"AutoConfig": "Config", "AutoModelForCausalLM": "Policy", "AutoModelForSequenceClassification": "Judge"}


@pytest.fixture
def save(grpokit, tmp_path, monkeypatch):
    """Writes a folder whose model or tokenizer names code in it, and returns the flags that load it."""
    asked = []
    monkeypatch.setattr("builtins.input", lambda *question: asked.append(question) or "y")
    for module in ("transformers.dynamic_module_utils", "transformers.utils.hub"):
        monkeypatch.setattr(f"{module}.HF_MODULES_CACHE", str(tmp_path / "modules"))
    for auto in (AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer):
        monkeypatch.setattr(auto, "register", lambda *_, **__: None)  # One test's classes must not serve the next.

    def write(role, part, known_type=False):
        model = make_model("llama", num_labels=1)
        model = AutoModelForSequenceClassification.from_config(model.config) if role == "reward_model" else model
        for item in (model, make_tokenizer()):
            item.save_pretrained("remote")
        Path("remote/own.py").write_text(CODE)
        if part == "model":
            path, changes = Path("remote/config.json"), {"auto_map": {k: f"own.{v}" for k, v in CLASSES.items()}}
            changes |= {} if known_type else {"model_type": "homemade"}
        else:
            path = Path("remote/tokenizer_config.json")
            changes = {"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}, "tokenizer_class": "Tokenizer"}
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return f"{DATA} --{role}_name_or_path remote --max_steps 1 --save_strategy no"

    yield write
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
    assert asked == []


@pytest.mark.parametrize("role", ["model", "reward_model"])
@pytest.mark.parametrize(("part", "known_type"), [("model", False), ("model", True), ("tokenizer", False)])
def test_a_folders_code_runs_only_when_trusted(grpokit, save, role, part, known_type):
    flags = save(role, part, known_type)
    status, _, err = grpokit(flags)
    assert not Path("ran").exists()
    if known_type:  # transformers has classes of its own for it
        assert status == 0, err
    else:
        assert (status, "--trust_remote_code" in err.splitlines()[-1]) == (2, True), err

    status, _, err = grpokit(f"{flags} --trust_remote_code")
    assert (status, Path("ran").exists()) == (0, True), err
