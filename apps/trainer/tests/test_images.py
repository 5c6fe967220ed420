"""Training on images: the gradient, what is shared, and what must stay apart."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import datasets
import pytest
import torch
from peft import LoraConfig
from tiny import SETTINGS, Recorder, flat, make_model, make_tokenizer, update_error
from transformers import AutoModelForImageTextToText, AutoProcessor
from vision import chat, make_vlm, picture, reference_step

from grpokit import GRPOConfig, GRPOTrainer
from grpokit.data import training
from grpokit.data.images.messages import pictures_of
from grpokit.data.images.processing import ImageReader
from grpokit_checkpointing import disable_checkpointing

slow = pytest.mark.slow
EXACT = 5e-5
BETWEEN = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}, {"type": "image"}]
MIXED = [
    {"prompt": chat(), "images": [picture(0)]},
    {"prompt": chat(), "images": [picture(2)]},  # the same tokens
    {"prompt": chat(BETWEEN), "images": [picture(1), picture(4)]},
    {"prompt": chat("none"), "images": None},
    {"prompt": chat([{"type": "image", "image": picture(3)}, {"type": "text", "text": "in"}])},
]
ROWS = [{"prompt": chat(), "image": picture(2 * seed)} for seed in range(8)]


@pytest.fixture
def build(tmp_path):
    def make(name="qwen3_vl", rows=ROWS, output="run", vlm=None, **settings):
        model, processor = vlm or make_vlm(name)
        given = {key: settings.pop(key) for key in [*settings] if key not in GRPOConfig.__dataclass_fields__}
        args = GRPOConfig(str(tmp_path / output), **SETTINGS | {"shuffle_dataset": False} | settings)
        trainer = GRPOTrainer(model, reward := Recorder(), args, rows, processing_class=processor, **given)
        trainer.seen = reward
        return trainer

    return make


def check_step(trainer, processor=None):
    start = copy.deepcopy(trainer.model)
    disable_checkpointing(start)
    trainer.train()
    [call], expected = trainer.seen.calls, copy.deepcopy(start)
    rewards = [trainer.seen.score(None, ids) for ids in call["completion_ids"]]
    reference_step(expected, processor or trainer.processing_class, call, rewards, trainer.args.learning_rate)
    assert update_error(trainer.model, expected, start) < EXACT
    return start


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_vl",
        "gemma3",
        "llava_next",
        *(pytest.param(name, marks=slow) for name in ("qwen2_5_vl", "qwen3_5", "qwen3_vl_moe", "gemma4", "idefics3")),
    ],
)
def test_a_mixed_batch_gives_the_exact_gradient_of_tower_and_language_model(build, name):
    trainer = build(name, MIXED, per_device_train_batch_size=20, router_aux_loss_coef=0)
    start = check_step(trainer)
    for path in ("Rollout engine", "Packing"):
        assert (trainer.fast_paths[path] is None) == (name != "llava_next")
    pairs = zip(trainer.model.named_parameters(), start.parameters(), strict=True)
    assert any("vis" in path and not torch.equal(after, before) for (path, after), before in pairs)


def test_a_completion_never_sees_its_future_where_a_prompt_does(build):
    trainer = build("paligemma")
    trainer.train()
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_placeholder_may_lie_past_the_tokens_that_can_be_sampled(build):
    model, processor = make_vlm("mllama")
    tokenizer, sampled = processor.tokenizer, model.config.text_config.vocab_size
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), sampled)] + ["<last>"])
    processor.image_token, processor.image_token_id = "<last>", sampled
    processor.chat_template = processor.chat_template.replace("<image>", "<last>")
    model.config.image_token_id = sampled
    trainer = build(vlm=(model, processor))
    trainer.train()
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("llava_next", marks=slow)])
def test_lora_on_the_tower_with_checkpointing_and_split_groups(build, name):
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=1)
    options = {"checkpointed_layers": "all", "token_budget": 30, "beta": 0.1, "learning_rate": 1.0}
    check_step(build(name, MIXED, peft_config=lora, per_device_train_batch_size=20, **options))


def test_checkpointed_layers_counts_those_of_the_language_model(build):
    trainer, runs = build(checkpointed_layers=1), []
    first = trainer.model.get_decoder().layers[0].input_layernorm
    first.register_forward_pre_hook(lambda *_: runs.append(torch.is_grad_enabled()))
    trainer.train()
    assert sum(runs) == 2


def test_a_group_processes_and_encodes_once_and_processing_runs_ahead(build, monkeypatch):
    trainer = build(peft_config=LoraConfig(), beta=0.1, num_iterations=2, max_steps=6)
    towers, processed, encode = [], [], ImageReader.encode
    trainer.model.model.model.visual.register_forward_pre_hook(lambda *_: towers.append(trainer.state.global_step))

    def counted(self, chat, *rest):
        processed.append(pictures_of(chat)[0].tobytes())
        return encode(self, chat, *rest)

    def read(self, *arguments):
        on_main.append(threading.current_thread() is threading.main_thread())
        return plain_read(self, *arguments)

    on_main, plain_read = [], type(trainer._reader).read
    monkeypatch.setattr(ImageReader, "encode", counted)
    monkeypatch.setattr(type(trainer._reader), "read", read)
    trainer.train()
    assert [step for step in towers if step] == [2, 2, 4, 4]  # The first step has the probes too.
    assert len(set(processed)) == len(processed)
    assert on_main[:3] == [True, False, False]


@pytest.mark.parametrize("own_rollouts", [False, True])
def test_the_next_images_are_processed_while_the_host_waits_for_completions(build, monkeypatch, own_rollouts):
    def rollout(prompts, trainer):
        events.append("rollout_func")
        options = {"add_generation_prompt": True, "tokenize": True}
        ids = [trainer.processing_class.apply_chat_template(one, **options)[0] for one in prompts]
        return {"prompt_ids": ids, "completion_ids": [[5 + i, 7] for i in range(len(ids))], "logprobs": None}

    model, processor = make_vlm("qwen3_vl")
    model.generation_config.eos_token_id = None
    settings = {"max_steps": 2, "max_completion_length": 40, "rollout_func": rollout if own_rollouts else None}
    trainer, events = build(vlm=(model, processor), **settings), []
    trainer.seen.score = lambda _, ids: events.append("reward") or ids[0]
    model.model.visual.register_forward_pre_hook(
        lambda *_: None if torch.is_grad_enabled() else events.append("prefill")
    )
    monkeypatch.setattr(
        training, "ThreadPoolExecutor", lambda count: events.append("read") or ThreadPoolExecutor(count)
    )
    trainer.train()
    order = [event for event, _ in groupby(events)]
    expected = ["read", "rollout_func"] if own_rollouts else ["prefill", "read"]
    assert order[-4:] == ["reward", *expected, "reward"]


@pytest.mark.parametrize(("checkpointed", "runs"), [(1, 2), (2, 3)])
def test_the_tower_is_checkpointed_once_the_text_layers_leave_it_little_room(build, checkpointed, runs):
    vlm, calls = make_vlm("qwen3_vl", num_hidden_layers=4), []
    trainer = build(vlm=vlm, checkpointed_layers=checkpointed, per_device_train_batch_size=4)
    trainer.model.model.visual.blocks[0].norm1.register_forward_pre_hook(
        lambda *_: calls.append(torch.is_grad_enabled())
    )
    trainer.train()
    assert calls[-runs - 1 :] == [False] + [True] * runs


def test_rewards_get_blocks_and_columns(build):
    trainer = build(rows=datasets.Dataset.from_list(ROWS), remove_unused_columns=True)
    trainer.train()
    [call] = trainer.seen.calls
    image, text = call["prompts"][4][0]["content"]
    assert (image["type"], text) == ("image", {"type": "text", "text": "go"})
    assert image["image"].tobytes() == call["image"][4].tobytes() == picture(2).tobytes()


@pytest.mark.parametrize("kind", ["list", "dataset", "transformed", "stream"])
def test_every_kind_of_dataset_trains_alike(build, kind):
    table = datasets.Dataset.from_list(ROWS)
    paths = table.cast_column("image", datasets.Image(decode=False))
    rows = {"list": list(paths), "dataset": table, "transformed": table.with_transform(dict)}
    trainer, plain = build(rows=rows.get(kind, table.to_iterable_dataset()), max_steps=3), build(max_steps=3)
    trainer.train()
    plain.train()
    assert torch.equal(flat(trainer.model), flat(plain.model))


def test_a_resume_inside_a_reused_rollout_is_exact(build, tmp_path):
    options = {"max_steps": 4, "num_iterations": 2, "beta": 0.1, "save_strategy": "steps", "save_steps": 1}
    whole = build(**options)
    whole.train()
    resumed = build(output="again", **options)
    resumed.train(tmp_path / "run/checkpoint-1")
    assert torch.equal(flat(resumed.model), flat(whole.model))
    (tmp_path / "run/checkpoint-1/grpokit_images.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match=r"grpokit_images\.safetensors has changed"):
        build(output="third", **options).train(tmp_path / "run/checkpoint-1")


def test_a_resume_on_other_images_says_so(build, tmp_path, caplog):
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    build(**options).train()
    build(rows=copy.deepcopy(ROWS), output="same", **options).train(tmp_path / "run/checkpoint-1")
    assert "checksum" not in caplog.text
    build(rows=ROWS[::-1], output="other", **options).train(tmp_path / "run/checkpoint-1")
    assert "checksum of train_dataset's images" in caplog.text


@pytest.mark.parametrize("name", ["qwen3_vl", "llava_next"])
def test_a_sampled_placeholder_is_a_token_like_any_other(build, name):
    model, processor = make_vlm(name)
    model.generation_config.eos_token_id = None
    head = model.get_output_embeddings()
    head.bias = torch.nn.Parameter(6 * torch.eye(head.out_features)[model.config.image_token_id])
    trainer = build(vlm=(model, processor), max_completion_length=6)
    trainer.train()
    assert any(model.config.image_token_id in ids[:-1] for ids in trainer.seen.calls[0]["completion_ids"])
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("opening", ["", "own "])
def test_a_rollout_func_trains_on_the_images(build, opening):
    model, processor = make_vlm("qwen3_vl")
    other = copy.deepcopy(processor)
    other.chat_template = opening + processor.chat_template

    def rollout(prompts, trainer):
        ids = [other.apply_chat_template(one, add_generation_prompt=True, tokenize=True)[0] for one in prompts]
        return {"prompt_ids": ids, "completion_ids": [[5 + i, 7] for i in range(len(ids))], "logprobs": None}

    check_step(build(vlm=(model, processor), rollout_func=rollout), other)
    bare = {"prompt_ids": [[5]] * 8, "completion_ids": [[5]] * 8, "logprobs": None}
    with pytest.raises(ValueError, match="without the tokens of that prompt's images"):
        build(output="bare", rollout_func=lambda prompts, trainer: bare).train()


def test_a_folder_brings_its_processor_and_the_run_keeps_it(tmp_path):
    model, processor = make_vlm("qwen3_vl")
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    args = GRPOConfig(str(tmp_path / "run"), **SETTINGS, log_completions=True, num_generations_eval=2)
    kept = []
    trainer = GRPOTrainer(
        str(tmp_path / "model"), Recorder(), args, ROWS, ROWS[:3], compute_metrics=lambda one: kept.append(one) or {}
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    assert torch.equal(flat(AutoModelForImageTextToText.from_pretrained(tmp_path / "run")), flat(trainer.model))
    assert AutoProcessor.from_pretrained(tmp_path / "run").chat_template == processor.chat_template
    assert len(json.dumps([kept[0].inputs, kept[0].columns])) < 3 * 8000, "an evaluation must keep only thumbnails"
    records = map(json.loads, Path(tmp_path / "run/_runlog.jsonl").read_text().splitlines())
    [groups] = [record["groups"] for record in records if record.get("kind") == "groups"]
    assert [(group["prompt"], len(group["images"])) for group in groups] == [("[image] go", 1)] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "text", "image": picture(0)}, "row 1 of train_dataset.*need chat messages"),
        ({"prompt": chat(BETWEEN), "image": picture(0)}, "row 1 .* 2 image placeholders for 1 images"),
        ({"prompt": chat(BETWEEN)}, "row 1 .* 2 image placeholders for 0 images"),
        ({"prompt": chat(), "image": "absent.png"}, r"Image 1 in row 1 .*absent\.png.*No such file"),
        ({"prompt": chat(), "images": [picture(0), b"junk"]}, "Image 2 in row 1 .*damaged"),
        ({"prompt": chat("<image> what?"), "image": picture(0)}, "row 1 .*holds the text '<image>'"),
        ({"prompt": chat([{"type": "video", "path": "a.mp4"}])}, "video.*row 1"),
        ({"prompt": chat(), "image": picture(0, (3000, 4))}, "processor rejects the prompt in row 1.*aspect ratio"),
        ({"prompt": chat(), "images": [picture(0)] * 400}, "row 1 .*tokens, but the model's context"),
    ],
)
def test_a_bad_row_is_named_before_training(build, row, message):
    with pytest.raises(ValueError, match=message):
        build(rows=[ROWS[0], row, ROWS[1]])


def test_no_image_is_left_out_silently(build, tmp_path):
    model, processor = make_vlm("qwen3_vl")
    processor.chat_template = processor.chat_template.replace("b.type == 'image'", "m.role == 'tool'")
    with pytest.raises(ValueError, match="leaves out the images of the user message in row 0"):
        build(vlm=(model, processor))
    with pytest.raises(ValueError, match=r"row 0 .*the model takes only text"):
        build(vlm=(make_model(), make_tokenizer()))


@pytest.mark.parametrize("name", ["gemma3", "idefics3"])
def test_a_full_fine_tune_under_autocast(build, name):
    trainer = build(name, bf16=True, use_cpu=True)
    start = flat(trainer.model)
    trainer.train()
    assert not torch.equal(flat(trainer.model), start)
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "qwen3_5", "gemma3", "gemma4", "idefics3"])
def test_a_mixed_batch_stays_on_the_fast_paths_of_a_gpu(build, name):
    model, processor = make_vlm(name)
    trainer = build(vlm=(model.bfloat16(), processor), rows=MIXED, per_device_train_batch_size=20, bf16=True)
    trainer.train()
    assert [trainer.fast_paths[path] for path in ("Rollout engine", "CUDA graphs", "Packing")] == [None] * 3
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] < 0.05
    assert 0 < trainer.state.log_history[0]["grad_norm"] < float("inf")


def test_a_model_whose_text_sees_its_future_is_refused(build):
    model = make_model("gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(ValueError, match=r"Row 0 .*would see its own future"):
        build(vlm=(model, make_tokenizer()), rows=[{"prompt": "a"}])


@slow
def test_thumbnails_reach_wandb(build, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {"MODE": "offline", "CONSOLE": "off", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    try:
        build(rows=MIXED, per_device_train_batch_size=20, report_to="wandb", log_completions=True).train()
    finally:
        wandb.teardown()
    [file] = tmp_path.glob("wandb/offline-run-*/files/media/table/completions_*")
    table = json.loads(file.read_text())
    assert [len(row[table["columns"].index("images")]) for row in table["data"][::4]] == [1, 1, 2, 0, 1]
