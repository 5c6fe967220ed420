"""Stock transformers loads the trained policy from an export, whatever was trained and however its base was loaded."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file
from test_experts import publish_in_mxfp4
from tiny import FAMILIES, TEMPLATE, make_model, make_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig
from wrappers import MULTI_TOKEN_HEAD, PROCESSOR_FILES, WRAPPERS, publish

from grpokit.export import export

TOKENS = torch.tensor([[5, 9, 14, 7, 30, 11]])
RUN = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_completion_length": 6, "use_cpu": True}


def lora(**changes):
    return LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"], **changes})


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS, use_cache=False).logits


def tensors(folder):
    return {name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()}


@pytest.fixture
def store(tmp_path):
    def save(model):
        for part in (model, make_tokenizer()):
            part.save_pretrained(tmp_path / "base")
        return str(tmp_path / "base")

    return save


@pytest.fixture
def train(make_trainer):
    def run(model, **settings):
        trainer = make_trainer(model, **RUN | settings)
        before = logits(trainer.model)
        trainer.train()
        trainer.save_model()
        assert (logits(trainer.model) - before).abs().max() > 1e-3
        return trainer.model

    return run


@pytest.fixture
def check(tmp_path):
    """Exports the run, and compares what transformers loads with the policy."""

    def run(policy, kind=AutoModelForCausalLM):
        expected = logits(policy)
        found = export(tmp_path / "run", tmp_path / "out").comparison
        attention = policy.config.get_text_config()._attn_implementation  # SDPA may drop a soft-cap.
        model, report = kind.from_pretrained(tmp_path / "out", output_loading_info=True, attn_implementation=attention)
        assert not report["missing_keys"]
        assert not report["unexpected_keys"]
        assert not hasattr(model, "peft_config")
        assert not hasattr(model.config, "quantization_config")
        torch.testing.assert_close(logits(model), expected)
        assert found.rows[0].kept == pytest.approx(1, abs=1e-3)
        assert found.rows[0].error < 1e-5
        return model

    return run


ADAPTERS = {
    "none": lambda: None,
    "lora": lora,
    "rslora": lambda: lora(use_rslora=True, rank_pattern={"q_proj": 2}, lora_dropout=0.5),
    "dora": lambda: lora(use_dora=True),
    "biases": lambda: lora(bias="all"),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "modules_to_save": lambda: lora(modules_to_save=["lm_head", "input_layernorm"]),
    "a whole block": lambda: lora(layers_to_transform=[0], modules_to_save=["layers.1"]),
    "ia3": lambda: IA3Config(task_type="CAUSAL_LM"),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_export_is_the_trained_policy(train, check, store, tmp_path, adapter):
    model = check(train(store(make_model()), peft_config=ADAPTERS[adapter]()))
    assert tensors(tmp_path / "out").keys() == tensors(tmp_path / "base").keys()
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    assert sorted(model.generation_config.eos_token_id) == [1, 2, 3, 4]  # with the template's end of turn


@pytest.mark.parametrize(
    ("changes", "tied"),
    [
        ({}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [5, 9]}, True),
    ],
)
def test_embeddings_stay_tied_unless_training_told_them_apart(train, check, store, tmp_path, changes, tied):
    model = check(train(store(make_model(tie_word_embeddings=True)), peft_config=lora(**changes)))
    assert model.config.tie_word_embeddings == tied
    assert ("lm_head.weight" not in tensors(tmp_path / "out")) == tied


@pytest.mark.parametrize(
    "family", [name if name == "qwen3_moe" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_each_family_keeps_its_published_names(train, check, store, tmp_path, family):
    model = make_model(family)
    experts = ["experts.gate_up_proj", "experts.down_proj"] if "experts_implementation" in FAMILIES[family] else None
    targets = {"mamba": ["in_proj"]}.get(family, ["q_proj"] if experts else "all-linear")
    check(train(store(model), peft_config=lora(target_modules=targets, target_parameters=experts)))
    assert tensors(tmp_path / "out").keys() == tensors(tmp_path / "base").keys()


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(
    "family", [name if name == "qwen3_5" else pytest.param(name, marks=pytest.mark.slow) for name in WRAPPERS]
)
def test_a_multimodal_model_keeps_its_tensors_and_processor(train, check, tmp_path, monkeypatch, family, adapter):
    monkeypatch.setattr("grpokit.export.files.SHARD_BYTES", 20_000)
    source, out = publish(family, tmp_path / "source"), tmp_path / "out"
    check(train(source, peft_config=lora() if adapter else None), AutoModelForImageTextToText)
    given, written = tensors(tmp_path / "source"), tensors(out)
    assert written.keys() == given.keys()
    assert (MULTI_TOKEN_HEAD.keys() <= written.keys()) == (family == "qwen3_5")
    assert all(torch.equal(written[name], given[name]) for name in given if "vis" in name or "mtp." in name)
    assert {name: json.loads((out / name).read_text()) for name in PROCESSOR_FILES} == PROCESSOR_FILES
    assert len(list(out.glob("model-*.safetensors"))) > 2


def test_another_trainers_adapter_for_the_language_model_gives_that_model(check, tmp_path):
    language_model = AutoModelForCausalLM.from_pretrained(publish("qwen3_5", tmp_path / "source"))
    policy = get_peft_model(language_model, lora(init_lora_weights=False))
    policy.save_pretrained(tmp_path / "run")
    check(policy)


QUANTIZATIONS = {
    "nf4": {"bnb_4bit_quant_type": "nf4"},
    "nested fp4": {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["o_proj", "lm_head"]},
    "stored as floats": {"bnb_4bit_quant_storage": "float32"},
}


@pytest.mark.parametrize(("kind", "dora"), [*((kind, False) for kind in QUANTIZATIONS), ("nf4", True)])
def test_an_adapter_is_merged_into_the_4_bit_weights_that_it_was_trained_on(train, check, store, kind, dora):
    quantization = BitsAndBytesConfig(load_in_4bit=True, **QUANTIZATIONS[kind])
    check(train(store(make_model()), peft_config=lora(use_dora=dora), quantization_config=quantization))


def test_weights_that_were_quantized_from_bf16_are_so_again(train, store, tmp_path):
    settings = {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True),
        "model_init_kwargs": {"dtype": "bfloat16"},
    }
    policy = train(store(make_model()), peft_config=lora(modules_to_save=["lm_head"]), **settings).get_base_model()
    export(tmp_path / "run", tmp_path / "out")
    layer, written = policy.model.layers[0].self_attn.q_proj, tensors(tmp_path / "out")
    expected = dequantize_module_weight(layer.base_layer).float() + layer.get_delta_weight("default")
    assert torch.equal(written["model.layers.0.self_attn.q_proj.weight"], expected)
    assert torch.equal(written["lm_head.weight"], policy.lm_head.weight.float())


def test_a_base_that_is_stored_in_4_bits_is_dequantized(train, check, store, model_folder):
    quantization = BitsAndBytesConfig(load_in_4bit=True)
    base = store(AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=quantization))
    check(train(base, peft_config=lora()))


def test_an_8_bit_base_gives_its_dequantized_weights(train, model_folder, tmp_path):
    policy = train(model_folder, peft_config=lora(), quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    export(tmp_path / "run", tmp_path / "out")
    layer = policy.get_base_model().model.layers[0].self_attn.q_proj
    expected = layer.weight.data * layer.base_layer.state.SCB[:, None] / 127 + layer.get_delta_weight("default")
    torch.testing.assert_close(tensors(tmp_path / "out")["model.layers.0.self_attn.q_proj.weight"], expected)


def test_mxfp4_experts_are_written_unpacked(train, check, tmp_path):
    publish_in_mxfp4(tmp_path / "source")
    check(train(str(tmp_path / "source"), peft_config=LoraConfig(task_type="CAUSAL_LM")))


@pytest.mark.parametrize(("stored", "loaded"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_the_base_is_rounded_as_in_training_and_the_adapter_is_not(train, check, store, stored, loaded):
    base = store(make_model().to(getattr(torch, stored)))
    policy = train(base, peft_config=lora(modules_to_save=["lm_head"]), model_init_kwargs={"dtype": loaded})
    check(policy.float())


def test_modules_that_were_trained_in_fp32_on_a_narrower_base_are_not_rounded(check, store, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(store(make_model().half()), dtype=torch.float32)
    policy = get_peft_model(base, lora(init_lora_weights=False, modules_to_save=["lm_head"]))
    base.lm_head.weight.data *= 1.001
    policy.save_pretrained(tmp_path / "run")
    check(policy)


def test_a_rounded_embedding_scale_does_not_count_as_an_error(train, check, store):
    check(train(store(make_model("gemma3_text").bfloat16()), peft_config=lora()))


def test_a_whole_model_keeps_its_dtype_and_its_bits(train, store, tmp_path):
    policy = train(store(make_model()), model_init_kwargs={"dtype": "bfloat16"})
    assert [row.error for row in export(tmp_path / "run", tmp_path / "out").comparison.rows] == [0]
    torch.testing.assert_close(tensors(tmp_path / "out"), dict(policy.state_dict()), rtol=0, atol=0)


def test_a_moved_run_with_its_own_base_exports(train, check, tmp_path):
    policy = train(make_model(), peft_config=lora(), output_dir=str(tmp_path / "first"))
    shutil.move(tmp_path / "first", tmp_path / "run")
    check(policy)


def test_an_adapter_in_the_folder_of_its_base_exports(train, check, store, tmp_path):
    policy = train(store(make_model()), peft_config=lora())
    shutil.copytree(tmp_path / "base", tmp_path / "run", dirs_exist_ok=True)
    check(policy)


def test_the_figures_are_those_of_a_plain_merge_in_bf16(store, tmp_path, monkeypatch):
    monkeypatch.setattr("grpokit.export.comparison._STAND_INS", [("1 + 2?", "3 a b c"), ("7?", "d")])
    base = AutoModelForCausalLM.from_pretrained(store(make_model("llama").bfloat16()), dtype=torch.float32)
    policy = get_peft_model(base, lora(init_lora_weights=False, lora_alpha=0.02))
    policy.save_pretrained(tmp_path / "run")
    texts = [make_tokenizer()(text, return_tensors="pt") for text in ("u:1 + 2?<turn>a:3 a b c", "u:7?<turn>a:d")]

    def scores(model):
        return torch.cat([model(**text).logits[0] for text in texts]).detach().log_softmax(-1)

    trained = scores(policy)
    with policy.disable_adapter():
        before = scores(policy)
    merged = policy.merge_and_unload()
    for weight in merged.parameters():
        weight.data = weight.data.bfloat16().float()
    rounded, weights = scores(merged), trained.exp() / len(trained)
    kept = (weights * (rounded - before) * (trained - before)).sum() / (weights * (trained - before) ** 2).sum()
    assert 0.05 < kept < 0.9

    exact, cast = export(tmp_path / "run", tmp_path / "out").comparison.rows
    (written,) = export(tmp_path / "run", tmp_path / "half", torch.bfloat16).comparison.rows
    assert written == cast
    assert (exact.kept, cast.kept) == pytest.approx((1, float(kept)), abs=1e-2)
    assert cast.error == pytest.approx(float((weights * (rounded - trained) ** 2).sum().sqrt()), rel=1e-2)
    assert {tensor.dtype for tensor in tensors(tmp_path / "half").values()} == {torch.bfloat16}


def test_the_shift_of_a_continued_adapter_is_measured_from_that_adapter(train, store, tmp_path, caplog):
    base, sft = store(make_model()), str(tmp_path / "sft")
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(init_lora_weights=False)).save_pretrained(sft)
    train(sft, learning_rate=1e-4)
    own = export(tmp_path / "run", tmp_path / "out").comparison
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora()).save_pretrained(sft)
    whole = export(tmp_path / "run", tmp_path / "again").comparison
    assert (own.baseline, whole.baseline) == (sft, base)
    assert own.shift < whole.shift / 10
    assert "does not hold the weights that the run began with" in caplog.text
