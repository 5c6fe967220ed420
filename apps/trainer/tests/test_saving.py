"""However a model is given, stock transformers and PEFT load the trained policy from what is saved, and it resumes."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import make_model, make_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from wrappers import MULTI_TOKEN_HEAD, PROCESSOR_FILES, WRAPPERS, publish

RUN = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 2, "max_completion_length": 6, "use_cpu": True}
RUN |= {"save_strategy": "steps", "save_steps": 1}
TOKENS = torch.tensor([[5, 9, 14, 7, 30, 11]])


def lora(**changes):
    return LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"], **changes})


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def tensors(folder):
    return {name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()}


@pytest.fixture
def train(make_trainer, tmp_path):
    """`given` makes the model and the trainer's arguments anew. Returns the trained policy's logits."""

    def run(given, **settings):
        trainer = make_trainer(**given(), **RUN | settings)
        before = logits(trainer.model)
        trainer.train()
        trainer.save_model()
        trained = logits(trainer.model)
        assert (trained - before).abs().max() > 1e-2
        resumed = make_trainer(**given(), **RUN | settings, output_dir=str(tmp_path / "resumed"))
        resumed.train(tmp_path / "run/checkpoint-1")
        assert torch.equal(logits(resumed.model), trained)
        return trained

    return run


@pytest.fixture
def base(tmp_path):
    for part in (make_model(), make_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.fixture
def sft(base, tmp_path):
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(init_lora_weights=False)).save_pretrained(
        tmp_path / "sft"
    )
    return str(tmp_path / "sft")


def on_base(base, adapter, **options):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter, **options)


WAYS = {
    "folder": lambda base, sft: {"model": base},
    "object": lambda base, sft: {"model": AutoModelForCausalLM.from_pretrained(base)},
    "folder and peft_config": lambda base, sft: {"model": base, "peft_config": lora()},
    "a new PeftModel": lambda base, sft: {"model": get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora())},
    "an adapter's folder": lambda base, sft: {"model": sft},
    "a loaded PeftModel": lambda base, sft: {"model": on_base(base, sft, is_trainable=True)},
    "a named adapter": lambda base, sft: {"model": on_base(base, sft, is_trainable=True, adapter_name="mine")},
    "an adapter in transformers": lambda base, sft: {"model": AutoModelForCausalLM.from_pretrained(sft)},
    "the same, unfrozen": lambda base, sft: {"model": AutoModelForCausalLM.from_pretrained(sft).requires_grad_(True)},
    "merged": lambda base, sft: {"model": on_base(base, sft).merge_and_unload().requires_grad_(True)},
    "merged and peft_config": lambda base, sft: {"model": on_base(base, sft).merge_and_unload(), "peft_config": lora()},
    "never stored": lambda base, sft: {"model": make_model(initializer_range=0.05), "peft_config": lora()},
    "pissa": lambda base, sft: {"model": base, "peft_config": lora(init_lora_weights="pissa")},
    "modules_to_save": lambda base, sft: {"model": base, "peft_config": lora(modules_to_save=["lm_head"])},
}


@pytest.mark.parametrize("way", WAYS)
def test_what_is_saved_is_what_was_trained(train, base, sft, tmp_path, way):
    trained = train(lambda: WAYS[way](base, sft))
    for folder in (tmp_path / "run", tmp_path / "run/checkpoint-2"):
        loaded = [AutoModelForCausalLM.from_pretrained(folder)]
        if (folder / "adapter_config.json").exists():
            loaded.append(AutoPeftModelForCausalLM.from_pretrained(folder))
        for model in loaded:
            torch.testing.assert_close(logits(model), trained)
    copies_base = way in ("merged and peft_config", "never stored", "pissa")
    assert (tmp_path / "run/grpokit_base").exists() == copies_base


def test_a_continued_adapter_starts_from_its_training_and_leaves_the_base_frozen(make_trainer, base, sft):
    for way in ("an adapter's folder", "the same, unfrozen"):
        model = make_trainer(**WAYS[way](base, sft), use_cpu=True).model
        assert torch.equal(logits(model), logits(on_base(base, sft)))
        assert all("lora_" in name for name, weight in model.named_parameters() if weight.requires_grad)


def test_training_that_the_adapter_would_not_hold_is_refused(make_trainer, base, sft):
    with pytest.raises(ValueError, match="only the adapter is saved"):
        make_trainer(on_base(base, sft, is_trainable=True).requires_grad_(True))


def test_a_run_with_its_own_base_can_move(train, make_trainer, base, sft, tmp_path):
    trained = train(lambda: WAYS["merged and peft_config"](base, sft))
    shutil.move(tmp_path / "run", tmp_path / "moved")
    torch.testing.assert_close(logits(make_trainer(str(tmp_path / "moved"), use_cpu=True).model), trained)


def test_a_model_that_was_merged_after_training_is_saved_whole(make_trainer, base, tmp_path):
    trainer = make_trainer(base, peft_config=lora(), **RUN)
    trainer.train()
    trained = logits(trainer.model)
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(str(tmp_path / "merged"))
    assert not (tmp_path / "merged/adapter_config.json").exists()
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), trained)


@pytest.mark.parametrize(("family", "by_path"), [*((family, True) for family in WRAPPERS), ("qwen3_5", False)])
def test_a_multimodal_model_keeps_its_class_tensors_and_processor(train, tmp_path, family, by_path):
    source = publish(family, tmp_path / "source")
    trained = train(lambda: {"model": source if by_path else AutoModelForImageTextToText.from_pretrained(source)})
    given = tensors(tmp_path / "source")
    assert (MULTI_TOKEN_HEAD.keys() <= given.keys()) == (family == "qwen3_5")
    for folder in (tmp_path / "run", tmp_path / "run/checkpoint-2"):
        configs = [json.loads((place / "config.json").read_text()) for place in (folder, tmp_path / "source")]
        assert configs[0]["architectures"] == configs[1]["architectures"]
        saved = tensors(folder)
        assert saved.keys() == given.keys()
        untrained = [name for name in given if "vis" in name or name.startswith("mtp.")]
        assert untrained
        assert all(torch.equal(saved[name], given[name]) for name in untrained)
        assert {name: json.loads((folder / name).read_text()) for name in PROCESSOR_FILES} == PROCESSOR_FILES
        torch.testing.assert_close(logits(AutoModelForImageTextToText.from_pretrained(folder)), trained)


@pytest.mark.parametrize("family", WRAPPERS)
def test_an_adapter_acts_on_the_multimodal_checkpoint_that_it_was_trained_from(train, tmp_path, family):
    source = publish(family, tmp_path / "source")
    trained = train(lambda: {"model": source, "peft_config": lora()})
    run = tmp_path / "run"
    for model in (
        PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(source), run),
        AutoModelForImageTextToText.from_pretrained(run),
        (AutoPeftModelForCausalLM if family == "gemma3" else AutoPeftModel).from_pretrained(run),
    ):
        torch.testing.assert_close(logits(model), trained)


@pytest.mark.parametrize("given", ["path", "language model"])
@pytest.mark.parametrize("targets", [{}, {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}])
def test_an_adapter_acts_on_both_classes_of_its_checkpoint(train, make_trainer, tmp_path, given, targets):
    source, run = publish("qwen3_5", tmp_path / "source"), tmp_path / "run"
    model = (lambda: source) if given == "path" else lambda: AutoModelForCausalLM.from_pretrained(source)
    trained = train(lambda: {"model": model(), "peft_config": lora(**targets)})
    for kind in (AutoModelForCausalLM, AutoModelForImageTextToText):
        torch.testing.assert_close(logits(PeftModel.from_pretrained(kind.from_pretrained(source), run)), trained)
        torch.testing.assert_close(logits(kind.from_pretrained(run)), trained)
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(run)), trained)
    torch.testing.assert_close(logits(make_trainer(str(run), use_cpu=True).model), trained)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_checkpoint_of_the_language_model_alone_resumes_into_the_whole(make_trainer, tmp_path, caplog, adapter):
    """grpokit 0.1.0 loaded Qwen3.5 without its vision tower, and stored no identity."""
    source = publish("qwen3_5", tmp_path / "source")
    settings = RUN | {"beta": 0.1, "max_steps": 3, "sync_ref_model": not adapter, "ref_model_sync_steps": 1}
    language_model = AutoModelForCausalLM.from_pretrained(source)
    first = make_trainer(language_model, peft_config=lora() if adapter else None, **settings)
    with mock.patch("grpokit.checkpoint.model_files.add_copies"):
        first.train()
    checkpoint = tmp_path / "run/checkpoint-2"
    state = json.loads((checkpoint / "grpokit_state.json").read_text())
    del state["model"]
    (checkpoint / "grpokit_state.json").write_text(json.dumps(state))
    (checkpoint / "grpokit_manifest.json").unlink()
    resumed = make_trainer(source, peft_config=lora() if adapter else None, **settings)
    resumed.train(checkpoint)
    assert "will differ" not in caplog.text
    torch.testing.assert_close(logits(resumed.model), logits(first.model))


def test_no_untrained_tensor_is_carried_over_a_trained_one(train, tmp_path):
    """GPT-2 is published without its prefix, and ignores `attn.bias`, which also matches `c_attn.bias`."""
    make_model("gpt2").save_pretrained(source := tmp_path / "source")
    bare = {name.removeprefix("transformer."): value.clone() for name, value in tensors(source).items()}
    save_file(bare, source / "model.safetensors", {"format": "pt"})
    trained = train(lambda: {"model": str(source)})
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run")), trained)


def test_an_adapter_may_be_saved_into_the_folder_of_its_base(make_trainer, base):
    trainer = make_trainer(base, peft_config=lora(), **RUN)
    trainer.train()
    trainer.save_model(base)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(base)), logits(trainer.model))


def test_saving_after_merge_and_unload_saves_the_merged_model(make_trainer, base, tmp_path):
    trainer = make_trainer(base, peft_config=lora(), **RUN)
    trainer.train()
    trainer.save_model()
    trained = logits(trainer.model)
    trainer.model.merge_and_unload()
    trainer.save_model()
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run")), trained)


def test_a_second_stage_leaves_the_base_of_the_first(make_trainer, tmp_path):
    first = make_trainer(peft_config=lora(), **RUN)
    first.train()
    trained = logits(first.model)
    second = make_trainer(first.model.merge_and_unload(), peft_config=lora(), **RUN, output_dir=str(tmp_path / "more"))
    second.train()
    second.save_model(str(tmp_path / "run"))
    for folder, expected in (("run/checkpoint-2", trained), ("run", logits(second.model))):
        torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / folder)), expected)
