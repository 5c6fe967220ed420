"""`grpokit export` says what survived, overwrites nothing, and leaves nothing behind when it fails."""

import errno
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from command import DATA, command  # noqa: F401
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from test_export import logits, lora, tensors
from test_remote_code import save  # noqa: F401
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from grpokit.cli import main

TRAIN = f"{DATA} --reward_funcs rewards.py:digits --output_dir run --learning_rate 1e-4 --use_cpu"


@pytest.fixture
def export(grpokit, capsys):
    def run(flags):
        capsys.readouterr()
        return main(["export", *flags.split()]), *capsys.readouterr()

    return run


@pytest.fixture
def adapter(grpokit, model_folder):
    """Saves one as another trainer would."""

    def write(config=None, **loading):
        base = AutoModelForCausalLM.from_pretrained(model_folder, **loading)
        model = get_peft_model(base, config or lora(init_lora_weights=False))
        model.save_pretrained("adapter")
        return model

    return write


def test_it_prints_what_survived_and_how_to_keep_it(grpokit, export):
    assert grpokit(f"{TRAIN} --use_peft --load_in_4bit --learning_rate 1e-5")[0] == 0
    status, out, err = export("run served/exact")
    assert status == 0, err
    assert re.search(r"float32, as written +(99|100)\.\d% .*\nbfloat16, once cast +drowned", out)
    assert all(words in out for words in ("dequantized", "the run's own samples", "vLLM: --dtype float32"))
    names = {path.name for path in Path("served/exact").iterdir()}
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert names == {"config.json", "generation_config.json", "model.safetensors", *tokenizer}
    assert len({path.stat().st_mode for path in Path("served/exact").iterdir()}) == 1

    out = export("run served/half --dtype bfloat16")[1]
    assert "Export without --dtype" in out
    assert json.loads(Path("served/half/config.json").read_text())["dtype"] == "bfloat16"
    assert "says how it was trained" in export("run other --load_in_4bit")[2]


def test_an_unfinished_run_gives_its_newest_checkpoint_unless_that_is_damaged(grpokit, export):
    assert grpokit(f"{TRAIN} --save_steps 1")[0] == 0
    Path("run/model.safetensors").unlink()
    Path("empty").mkdir()
    assert "Exported run/checkpoint-2 to empty" in export("run empty")[1]
    torch.testing.assert_close(tensors(Path("empty")), tensors(Path("run/checkpoint-2")), rtol=0, atol=0)

    Path("run/checkpoint-2/model.safetensors").write_bytes(b"cut")
    status, _, err = export("run out")
    assert (status, "model.safetensors has changed" in err) == (2, True)
    assert "the run's own samples" in export("run/checkpoint-1 out")[1]


def test_a_model_whose_start_is_gone_exports_without_a_share(grpokit, export, model_folder):
    shutil.copytree(model_folder, "first")
    assert grpokit(f"{TRAIN} --model_name_or_path first")[0] == 0
    shutil.rmtree("first")
    status, out, _ = export("run out")
    assert (status, "the share of the training is unknown" in out) == (0, True)


def test_another_trainers_qlora_adapter_takes_its_quantization_from_flags(export, adapter):
    policy = adapter(quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True))
    assert "export it with --load_in_4bit" in export("adapter plain")[1]
    assert export("adapter out --load_in_4bit --bnb_4bit_quant_type fp4 --use_bnb_nested_quant")[0] == 0
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("out")), logits(policy))


def test_an_untrained_adapter_has_no_share(export, adapter):
    adapter(lora())
    status, out, _ = export("adapter out")
    assert (status, "%" in out) == (0, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("adapter", "The form is: grpokit export RUN DIR"),
        ("adapter out --dtype int8", "invalid choice"),
        ("adapter out --use_bnb_nested_quant", "need --load_in_4bit"),
        ("absent out", "absent is not a folder"),
        (". out", "holds no model, adapter or checkpoint"),
        ("adapter adapter", "adapter already holds README.md"),
        ("adapter rewards.py", "rewards.py exists, and is not a folder"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(export, adapter, flags, message):
    adapter()
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    status, _, err = export(flags)
    assert (status, message in err) == (2, True), err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "the training diverged"), (1e7, "Choose another --dtype")])
def test_weights_that_are_not_finite_are_refused(export, adapter, value, message):
    adapter()
    weights = {name: tensor.clone() for name, tensor in load_file("adapter/adapter_model.safetensors").items()}
    weights[max(weights)][0, 0] = value
    save_file(weights, "adapter/adapter_model.safetensors")
    status, _, err = export("adapter new/out --dtype float16")
    assert (status, message in err, Path("new").exists()) == (2, True, False), err


def test_an_adapter_that_has_no_merged_form_is_refused(export, adapter):
    adapter(LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]))
    status, _, err = export("adapter out")
    assert (status, "cannot be merged" in err, Path("out").exists()) == (2, True, False), err


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(("fault", "status"), [(full_disk, 1), (lambda *_: os.kill(os.getpid(), signal.SIGTERM), 130)])
def test_a_stopped_export_leaves_no_folder(export, adapter, monkeypatch, fault, status):
    adapter()
    monkeypatch.setattr("grpokit.export.files.save_file", fault)
    assert export("adapter new/out")[0] == status
    assert not Path("new").exists()


def test_a_models_own_code_runs_only_when_trusted_and_goes_with_it(grpokit, export, save):  # noqa: F811
    assert grpokit(f"{save('model', 'model')} --trust_remote_code --use_peft --output_dir run")[0] == 0
    status, _, err = export("run out")
    assert (status, "--trust_remote_code" in err) == (2, True), err
    status, _, err = export("run out --trust_remote_code")
    assert status == 0, err
    shutil.rmtree("remote")
    assert type(AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)).__name__ == "Policy"
