"""Mixtures of experts through the trainer: the balancing loss, routing replay, adapters and MXFP4."""

import copy
import json
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from tiny import STOP_IDS, Recorder, flat, make_model, make_tokenizer, sgd_step, update_error, with_unknown_routers
from transformers import AutoModelForCausalLM

from grpokit.metrics.averages import Averages
from grpokit.records import Row
from grpokit_checkpointing import disable_checkpointing
from grpokit_generation import Completion, Routes
from grpokit_models import UnsupportedError, forced_routes, is_hooked, read_routers

slow = pytest.mark.slow
EXACT = 2e-5
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def own_balancing_loss(model, rows, args):
    """transformers' loss, with the whole step as one padded batch."""
    dropped = args.mask_truncated_completions
    texts = [prompt + ([] if dropped and ids[-1] not in STOP_IDS else ids) for prompt, ids, _ in rows]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    mask = (torch.arange(ids.shape[1]) < torch.tensor(list(map(len, texts)))[:, None]).long()
    return model(input_ids=ids, attention_mask=mask, output_router_logits=True, use_cache=False).aux_loss


def check_step(make_trainer, model, **settings):
    reward = Recorder(lambda prompt, ids: sum(ids) % 11 / 5 * (len(prompt) % 2))  # Some groups have no advantage.
    trainer = make_trainer(model, reward, router_aux_loss_coef=2.0, per_device_train_batch_size=16, **settings)
    start = copy.deepcopy(trainer.model).double().cpu().eval()
    disable_checkpointing(start)
    trainer.train()
    expected, rows = copy.deepcopy(start), reward.rows(0)
    sgd_step(expected, rows, trainer.args, reference=start)
    without = copy.deepcopy(expected)
    balance = own_balancing_loss(start, rows, trainer.args)
    start.zero_grad()
    balance.backward()
    for weight, source in zip(expected.parameters(), start.parameters(), strict=True):
        if source.grad is not None:
            weight.data -= trainer.args.learning_rate * 2.0 * source.grad
    assert update_error(without, expected, start) > 100 * EXACT
    assert update_error(trainer.model, expected, start) < EXACT
    assert trainer.state.log_history[0]["aux_loss"] == pytest.approx(balance.item(), rel=1e-5)
    return trainer


@pytest.mark.parametrize(
    "family", ["mixtral", "gpt_oss", *(pytest.param(name, marks=slow) for name in ("olmoe", "qwen3_moe", "qwen3_next"))]
)
@pytest.mark.parametrize("lora", [False, True])
def test_the_balancing_loss_is_that_of_the_whole_step(make_trainer, family, lora):
    adapter = LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **ON_EXPERTS) if lora else None
    trainer = check_step(make_trainer, make_model(family), token_budget=40, beta=0.1, peft_config=adapter)
    paths = trainer.fast_paths
    assert paths["Rollout engine"] is paths["Packing"] is paths["Routing replay"] is paths["Grouped experts"] is None
    assert trainer.state.log_history[0]["sampling/flipped_routes"] == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"routing_replay": False, "token_budget": 40},
        {"mask_truncated_completions": True, "max_completion_length": 5},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"offload": True}},
    ],
    ids=str,
)
def test_settings_keep_the_balancing_loss(make_trainer, settings):
    check_step(make_trainer, make_model("mixtral"), **settings)


def test_padded_batches_give_the_same_loss(make_trainer, monkeypatch):
    monkeypatch.setattr("grpokit.model.fast_paths.unsupported_reason", lambda *_: "the test says so")
    check_step(make_trainer, make_model("mixtral"), token_budget=60)


def test_unknown_routers_compute_their_own_loss(make_trainer, monkeypatch, caplog):
    def unknown(model):
        raise UnsupportedError("the test says so")

    for module in ("grpokit.model.fast_paths", "grpokit_generation.engine"):
        monkeypatch.setattr(f"{module}.read_routers", unknown)
    trainer = check_step(make_trainer, make_model("mixtral"))
    assert trainer.fast_paths["Routing replay"] == "the test says so"
    assert "Routing replay is off" in caplog.text
    assert "Packing is off" in caplog.text
    with pytest.raises(ValueError, match="Reentrant"):
        make_trainer(make_model("mixtral"), gradient_checkpointing_kwargs={"use_reentrant": True})


@pytest.mark.parametrize("options", [None, {"offload": True}])
def test_checkpointing_keeps_a_models_own_balancing_loss(make_trainer, options):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}
    assert check_step(make_trainer, with_unknown_routers(), **settings).fast_paths["Packing"]


def gradient(model):
    return torch.cat([weight.grad.double().flatten() for weight in model.parameters()])


def randomly_routed_rows():
    """Three rows have one prompt, which two of them routed alike. The last token of one has no route."""
    random = np.random.default_rng(0)

    def routes(tokens):
        return random.random((tokens, 2, 4)).argsort()[..., :2].astype(np.uint8)

    shared, rows = routes(3), []
    for prompt, ids, known in ((shared, (8, 9, 1), 3), (shared.copy(), (7,), 1), (routes(3), (9, 9, 5, 6), 3)):
        completion = Completion(ids, (0.0,) * len(ids), True, routes=Routes(prompt, routes(known)))
        rows.append(Row((5, 6, 7), completion, advantage=len(ids) - 2.0))
    return rows


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_update_follows_the_recorded_routes(make_trainer, checkpointing):
    model, rows, metrics = make_model("mixtral"), randomly_routed_rows(), Averages()
    exact = copy.deepcopy(model).double().eval()
    trainer = make_trainer(model, router_aux_loss_coef=0, use_cpu=True, gradient_checkpointing=checkpointing)
    trainer.algorithm.updater.update(rows, metrics, torch.Tensor.backward)

    routers, flipped = read_routers(exact), []
    for row in rows:
        ids = torch.tensor(row.prompt_ids + row.completion.token_ids)
        given = torch.from_numpy(np.concatenate([row.completion.routes.prompt, row.completion.routes.completion]))
        known = torch.arange(len(ids)) < len(given)
        own = []
        with ExitStack() as stack:
            stack.enter_context(forced_routes(routers, given[torch.arange(len(ids)) % len(given)], known))
            for router in routers.modules:
                stack.enter_context(
                    router.register_forward_hook(
                        lambda _, __, out, own=own: own.append(routers.gating.reordered(out)[0].topk(2).indices)
                    )
                )
            logprobs = exact(input_ids=ids[None]).logits[0, 2:-1].log_softmax(-1).gather(1, ids[3:, None])
        (-row.advantage * logprobs.sum() / 8).backward()
        flipped.append((torch.stack(own, 1)[known].sort().values != given.sort().values).any(-1).flatten())
    assert (gradient(model) - gradient(exact)).norm() < EXACT * gradient(exact).norm()
    assert metrics.take()["sampling/flipped_routes"] == pytest.approx(torch.cat(flipped).double().mean().item())


def test_the_balancing_gradient_follows_the_loss_scale(make_trainer):
    model, gradients = make_model("mixtral"), []
    updater = make_trainer(model, router_aux_loss_coef=1.0, use_cpu=True).algorithm.updater
    rows = [replace(row, advantage=0.0) for row in randomly_routed_rows()]
    for scale in (1.0, 64.0):
        updater.update(rows, Averages(), lambda loss, scale=scale: (loss * scale).backward())
        gradients.append(gradient(model) / scale)
    assert gradients[0].norm() > 1e-3
    torch.testing.assert_close(*gradients)


def test_a_resume_inside_a_reused_rollout_keeps_its_routes(make_trainer, tmp_path):
    def build(**settings):
        return make_trainer(make_model("mixtral"), num_iterations=3, max_steps=3, learning_rate=0.5, **settings)

    whole, checkpoint = build(save_strategy="steps", save_steps=1), tmp_path / "run" / "checkpoint-1"
    whole.train()
    assert whole.state.log_history[1]["sampling/flipped_routes"] > 0
    resumed = build(output_dir=str(tmp_path / "again"))
    resumed.train(resume_from_checkpoint=checkpoint)
    assert torch.equal(flat(resumed.model), flat(whole.model))
    plain = build(output_dir=str(tmp_path / "plain"), routing_replay=False)
    plain.train()
    assert update_error(plain.model, whole.model, make_model("mixtral")) > 100 * EXACT

    (checkpoint / "grpokit_routes.safetensors").write_bytes(b"cut short")
    (checkpoint / "grpokit_manifest.json").unlink()
    with pytest.raises(ValueError, match=r"grpokit_routes\.safetensors.*damaged"):
        build(output_dir=str(tmp_path / "third")).train(resume_from_checkpoint=checkpoint)


def publish_in_mxfp4(folder):
    """Returns the model that the files describe. A byte holds two values, and 32 values share a power of two."""
    model = make_model("gpt_oss", intermediate_size=32)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-6, -3, codes.shape[:-1])
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors[f"{name}_scales"] = (powers + 127).to(torch.uint8)
        values = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** powers[..., None]
        model.get_parameter(name).data.copy_(values.flatten(2).mT)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return model.float()


@pytest.mark.parametrize("lora", [False, True])
def test_gpt_oss_trains_from_mxfp4_and_loads_again(make_trainer, tmp_path, monkeypatch, lora):
    source, saved = tmp_path / "source", tmp_path / "saved"
    described = publish_in_mxfp4(source)
    adapter = LoraConfig(task_type="CAUSAL_LM") if lora else None
    with monkeypatch.context() as patched:  # With this package, transformers would keep the experts in MXFP4.
        patched.setattr("transformers.quantizers.quantizer_mxfp4.is_kernels_available", lambda *_, **__: True)
        trainer = make_trainer(str(source), peft_config=adapter, use_cpu=True)
    ids = torch.tensor([[5, 6, 7, 8, 9, 10]])
    before = described.eval()(input_ids=ids).logits
    torch.testing.assert_close(trainer.model(input_ids=ids).logits, before)
    assert trainer.fast_paths["Rollout engine"] is trainer.fast_paths["Grouped experts"] is None
    trainer.train()
    trainer.save_model(str(saved))
    again = AutoModelForCausalLM.from_pretrained(source if lora else saved, dtype=torch.float32).float()
    again = PeftModel.from_pretrained(again, saved) if lora else again
    after = trainer.model(input_ids=ids).logits
    assert (after - before).abs().max() > 1e-3
    torch.testing.assert_close(again(input_ids=ids).logits, after)


def test_a_config_that_asks_for_router_logits_keeps_the_fast_paths(make_trainer):
    plain = make_trainer(make_model("olmoe"))
    model = make_model("olmoe", output_router_logits=True)
    model(input_ids=torch.tensor([[5, 6]]))  # which leaves transformers' hooks on the modules
    assert check_step(make_trainer, model).fast_paths == plain.fast_paths
    assert model.config.output_router_logits
    assert not any(map(is_hooked, model.modules()))
