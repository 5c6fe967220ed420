"""The memory that a job is estimated to need before its weights load."""

import re

import pytest
import torch
from command import DATA, command  # noqa: F401
from peft import LoraConfig, get_peft_model
from test_experts import publish_in_mxfp4
from tiny import FAMILIES, make_model, make_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from grpokit import GRPOConfig, GRPOTrainer
from grpokit.memory.estimate import check_before_loading, layout_of
from grpokit.memory.footprint import lasting_bytes, transient_bytes
from grpokit.memory.planner import GIB
from grpokit.model.loading import load_model
from grpokit_models import tiny_config

BITS = {
    "unquantized": None,
    "4": {"load_in_4bit": True},
    "nested": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["mlp", "lm_head"]},
    "8": {"load_in_8bit": True},
}
LORA = {"target_modules": "all-linear"}


def quantized(bits):
    return BITS[bits] and BitsAndBytesConfig(**BITS[bits])


@pytest.fixture
def compare(tmp_path):
    """Gives the estimate, and the same count of the loaded model."""

    def compare(folder, dtype="bfloat16", lora=None, bits="unquantized", **settings):
        args = GRPOConfig(str(tmp_path / "run"), use_cpu=True, model_init_kwargs={"dtype": dtype}, **settings)
        job = str(folder), args, lora and LoraConfig(**lora), quantized(bits)
        sizes = layout_of(*job).sizes()
        model = load_model(*job).model
        return sizes.total, lasting_bytes(model, args, None, args.device) + transient_bytes(model, None)

    return compare


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_just_below_what_each_family_loads(compare, tmp_path, family):
    """Some families keep a few small weights in fp32."""
    make_model(family).save_pretrained(tmp_path)
    lora = {"target_modules": ["x_proj"]} if family == "mamba" else {"r": 2}
    for estimate, loaded in compare(tmp_path), compare(tmp_path, "float16", lora, "4"):
        assert 0.98 * loaded <= estimate <= loaded


@pytest.mark.parametrize(
    "job",
    [
        {"dtype": "float32", "bf16": True, "beta": 0.1},
        {"dtype": "auto", "optim": "sgd"},
        {"dtype": "float16"},
        {"master_weights": False},
        {"lora": LORA | {"use_dora": True}, "bits": "4"},
        {"lora": {"modules_to_save": ["lm_head"]}, "fp16": True, "beta": 0.1},
        {"lora": LORA, "bits": "nested", "dtype": "float32", "bf16": True},
        {"lora": LORA, "bits": "8"},
    ],
    ids=str,
)
def test_it_equals_what_loads_in_each_setting(compare, model_folder, job):
    estimate, loaded = compare(model_folder, **job)
    assert estimate == loaded


@pytest.mark.parametrize("stored", ["adapter", "4", "8", "mxfp4", "vision", "its language model"])
def test_it_reads_what_is_stored(compare, model_folder, tmp_path, stored):
    folder, lora = tmp_path / "stored", None
    if stored in BITS:
        model = AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=quantized(stored))
        model.save_pretrained(folder)
        lora = LORA
    elif stored == "mxfp4":
        publish_in_mxfp4(folder)
    else:
        base, loader = model_folder, AutoModelForImageTextToText if stored == "vision" else AutoModelForCausalLM
        if stored != "adapter":
            base = tmp_path / "base"
            AutoModelForImageTextToText.from_config(tiny_config("qwen3_5")).save_pretrained(base)
        get_peft_model(loader.from_pretrained(base), LoraConfig(**LORA)).save_pretrained(folder)
    estimate, loaded = compare(folder, "float32", lora)
    assert estimate == loaded


@pytest.mark.parametrize("bits", ["unquantized", "4"])
def test_it_is_what_a_trained_step_holds(make_trainer, model_folder, bits):
    adapter, quantization = LoraConfig(**LORA) if BITS[bits] else None, quantized(bits)
    settings = {"optim": "adamw_torch", "use_cpu": True, "model_init_kwargs": {"dtype": "bfloat16"}}
    trainer = make_trainer(model_folder, peft_config=adapter, quantization_config=quantization, **settings)
    trainer.train()
    held = list(trainer.model.parameters())
    held += [weight for weight in held if weight.requires_grad]  # for their gradients
    held += [weight.quant_state.absmax for weight in held if hasattr(weight, "quant_state")]
    held += [value for state in trainer.optimizer.state.values() for value in state.values() if value.ndim]
    estimate = layout_of(model_folder, trainer.args, adapter, quantization).sizes().total
    assert estimate == sum(tensor.nbytes for tensor in held)


@pytest.fixture
def refusal(tmp_path):
    """Of a model of Qwen3-8B's shapes, whose folder has no weights."""
    shapes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    AutoConfig.for_model("qwen3", vocab_size=151936, **shapes).save_pretrained(tmp_path)

    def refusal(cap, **settings):
        args = GRPOConfig(str(tmp_path / "run"), use_cpu=True, max_memory_gib=cap, **settings)
        with pytest.raises(ValueError, match="This job needs at least") as error:
            GRPOTrainer(str(tmp_path), lambda **_: [], args, [{"prompt": "a"}], processing_class=make_tokenizer())
        return str(error.value)

    return refusal


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr("grpokit.memory.planner._CPU_SHARE", 1000)


@pytest.mark.parametrize(
    ("cap", "settings", "advice"),
    [
        (24, {}, r"122 GiB .* 24 GiB are .* 30.5 GiB. With `--dtype bfloat16 --use_peft` .* need 15.4 GiB"),
        (16, {"fp16": True}, r"With `--dtype float16 --fp16 --use_peft --load_in_4bit` .* need 6.09 GiB"),
        (100, {"master_weights": False}, r"With `--dtype bfloat16` .* need 61 GiB, and leave 39 GiB"),
        (5, {}, r"Even with `--dtype bfloat16 --use_peft --load_in_4bit` it would need 6.07 GiB"),
    ],
)
def test_the_refusal_names_the_first_settings_that_fit(refusal, cap, settings, advice):
    assert re.search(advice, refusal(cap, **settings))


def test_fsdp_divides_the_state_and_takes_no_quantized_weights(refusal, monkeypatch):
    monkeypatch.setattr(GRPOConfig, "world_size", 8)
    monkeypatch.setattr("grpokit.memory.estimate.sharding", lambda _: True)
    # An eighth of the weights and of Adam's moments, and all weights for the rollout.
    assert re.search(r"at least 42 GiB.*Even with `--dtype bfloat16 --use_peft` it would need 17.2 GiB", refusal(16))


@pytest.mark.parametrize("stored", [False, True])
def test_8_bits_give_way_to_4_unless_the_model_is_stored_in_them(make_trainer, model_folder, tmp_path, stored):
    if stored:
        config = AutoConfig.from_pretrained(model_folder)
        config.quantization_config = quantized("8")
        config.save_pretrained(model_folder := tmp_path / "stored")
    with pytest.raises(ValueError, match="The model's weights take") as error:
        make_trainer(model_folder, peft_config=LoraConfig(), quantization_config=quantized("8"), max_memory_gib=1e-9)
    assert ("--load_in_4bit in place of --load_in_8bit" in str(error.value)) != stored


def test_the_flags_that_it_names_train_under_the_same_cap(grpokit, tmp_path):
    make_model("llama", hidden_size=256, intermediate_size=2048).save_pretrained(tmp_path / "wide")
    make_tokenizer().save_pretrained(tmp_path / "wide")
    job = f"{DATA} --model_name_or_path wide --max_memory_gib 0.005 --max_steps 1"
    status, _, err = grpokit(job)
    assert status == 2
    [flags] = re.findall("With `(.*?)`", " ".join(err.split()))
    assert "--load_in_4bit" in flags
    status, _, err = grpokit(f"{job} {flags}")
    assert status == 0, err


def test_it_refuses_from_the_byte_at_which_the_later_check_does(make_trainer, model_folder):
    need = layout_of(model_folder, make_trainer().args, None, None).sizes().total
    with pytest.raises(ValueError, match="The model's weights take"):
        make_trainer(model_folder, max_memory_gib=(need - 1) / GIB)
    with pytest.raises(ValueError, match="state alone exceed"):
        make_trainer(model_folder, max_memory_gib=need / GIB)


@pytest.mark.parametrize(
    ("loading", "adapter", "trains"),
    [
        ({"num_hidden_layers": 1}, None, True),
        ({"device_map": "auto"}, None, True),
        ({}, LoraConfig(target_modules=["absent"]), True),
        ({}, None, False),
    ],
)
def test_what_it_cannot_tell_is_left_to_later(model_folder, tmp_path, loading, adapter, trains):
    args = GRPOConfig(str(tmp_path), max_memory_gib=1e-9, model_init_kwargs=loading)
    check_before_loading(model_folder, args, adapter, None, trains)


def test_it_draws_no_random_numbers(model_folder, tmp_path):
    before = torch.get_rng_state()
    layout_of(model_folder, GRPOConfig(str(tmp_path)), LoraConfig(), None).sizes()
    assert torch.equal(torch.get_rng_state(), before)
