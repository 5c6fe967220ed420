"""What `GRPOConfig` derives, what it keeps to itself, and how a script's parser reads it."""

import ast
import copy
import dataclasses
import graphlib
import pickle
from pathlib import Path

import pytest
import torch
from tiny import PROMPTS, Recorder
from transformers import HfArgumentParser

import grpokit.config
from grpokit import GRPOConfig, GRPOTrainer

EVALUATED = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
JUDGED = [
    {"load_best_model_at_end": True},
    {"save_strategy": "best"},
    {"lr_scheduler_type": "reduce_lr_on_plateau"},
    {"lr_scheduler_type": "greedy"},
]
SECRETS = {
    "hub_token": "hf_SECRET1",
    "model_init_kwargs": {"token": "hf_SECRET2", "revision": "v1", "proxies": {"https": "http://me:a@SECRET3@proxy"}},
    "vllm_server_base_url": "https://me:SECRET4@server/v1",
}


@dataclasses.dataclass
class ScriptConfig(GRPOConfig):
    mirrors: list[str] | None = None


def parse(flags):
    [args] = HfArgumentParser((GRPOConfig,)).parse_args_into_dataclasses(flags.split(), look_for_args_file=False)
    return args


def test_no_flags_give_the_defaults():
    args = parse("")
    assert args == GRPOConfig()
    assert not args.changed_fields


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--bf16 --beta 0.1", {"bf16": True, "beta": 0.1}),
        ("--bf16 false", {"bf16": False}),
        ("--use_liger_kernel", {"use_liger_kernel": True}),
        ("--gradient_checkpointing", {"activation_checkpointing": True, "checkpointed_layers": "all"}),
        ("--no_gradient_checkpointing", {"activation_checkpointing": False, "gradient_checkpointing": False}),
        ("--no-activation-checkpointing", {"activation_checkpointing": False}),
        ("--pad_to_multiple_of 8", {"pad_to_multiple_of": 8}),
        ("--checkpointed_layers all", {"checkpointed_layers": "all"}),
        ("--checkpointed_layers 3", {"checkpointed_layers": 3}),
        ('--generation_kwargs {"top_k":3}', {"generation_kwargs": {"top_k": 3}}),
        ("--pass_reward exact --pass_threshold 0.5", {"pass_reward": "exact", "pass_threshold": 0.5}),
    ],
)
def test_transformers_parser_reads_the_flags(flags, expected):
    args = parse(flags)
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize("kind", [GRPOConfig, ScriptConfig])
@pytest.mark.parametrize("export", [pickle.dumps, str, repr, "to_dict", "to_json_string", "to_sanitized_dict"])
def test_no_secret_leaves(kind, export):
    args = kind(**copy.deepcopy(SECRETS))
    args.mirrors = ["https://me:SECRET5@mirror"]
    text = str(getattr(args, export)() if isinstance(export, str) else export(args))
    assert "SECRET" not in text
    assert "https://server/v1" in text
    assert {name: getattr(args, name) for name in SECRETS} == SECRETS


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, dataclasses.replace])
def test_a_copy_keeps_the_secrets(duplicate):
    args = GRPOConfig(**SECRETS)
    copied = duplicate(args)
    assert copied is not args
    assert copied == args
    assert (copied.model_init_kwargs is args.model_init_kwargs) == (duplicate is not copy.deepcopy)


def test_no_saved_file_holds_the_token(make_trainer, tmp_path):
    trainer = make_trainer(hub_token="hf_SECRET", save_strategy="steps", save_steps=1)
    trainer.train()
    trainer.save_model()
    assert len(list(tmp_path.rglob("training_args.bin"))) == 2
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hf_SECRET" in path.read_bytes()]
    assert torch.load(tmp_path / "run/training_args.bin", weights_only=False).num_generations == 4


def test_a_released_config_unpickles_and_trains(model_folder, tmp_path):
    args = torch.load(Path(__file__).parent / "stored/format-1/checkpoint-1/training_args.bin", weights_only=False)
    assert (type(args), GRPOConfig.__module__) == (GRPOConfig, "grpokit.config")
    assert (args.beta, args.pass_reward, args.to_dict()["pass_reward"]) == (0.5, None, None)
    args.output_dir = str(tmp_path)
    args.gradient_accumulation_steps = 2
    trainer = GRPOTrainer(model_folder, Recorder(), args, [{"prompt": prompt} for prompt in PROMPTS])
    assert args.generation_batch_size == 16
    assert trainer.train().global_step == 2


@pytest.fixture(params=["passed", "assigned"])
def configure(request):
    def build(**settings):
        if request.param == "passed":
            return GRPOConfig(**EVALUATED, **settings)
        args = GRPOConfig(**EVALUATED)
        for name, value in settings.items():
            setattr(args, name, value)
        args.settle()
        return args

    return build


@pytest.mark.parametrize("settings", JUDGED)
def test_the_best_is_the_highest_reward(configure, settings):
    args = configure(**settings)
    args.settle()
    assert (args.metric_for_best_model, args.greater_is_better) == ("reward", True)
    assert args.lr_scheduler_kwargs == ({"mode": "max"} if "lr_scheduler_type" in settings else None)


@pytest.mark.parametrize("settings", JUDGED)
def test_the_worst_reward_is_refused(configure, settings):
    with pytest.raises(ValueError, match="greater_is_better=False would choose the worst reward"):
        configure(**settings, greater_is_better=False)


@pytest.mark.parametrize("scheduler", ["reduce_lr_on_plateau", "greedy"])
@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({}, "max"),
        ({"lr_scheduler_kwargs": {"patience": 2}}, "max"),
        ({"lr_scheduler_kwargs": {"mode": "min"}}, "min"),
        ({"metric_for_best_model": "pass@1"}, "max"),
        ({"metric_for_best_model": "loss"}, "min"),
        ({"metric_for_best_model": "kl", "greater_is_better": False}, "min"),
    ],
)
def test_the_scheduler_follows_the_metric(make_trainer, scheduler, settings, mode):
    trainer = make_trainer(lr_scheduler_type=scheduler, eval_dataset=[{"prompt": "a"}], **EVALUATED, **settings)
    assert trainer.create_scheduler(1, trainer.create_optimizer()).mode == mode


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"metric_for_best_model": "loss"}, ("loss", False, None)),
        ({"metric_for_best_model": "loss", "greater_is_better": True}, ("loss", True, {"mode": "max"})),
        ({"metric_for_best_model": "reward", "greater_is_better": False}, ("reward", False, None)),
        ({"lr_scheduler_type": "linear"}, (None, None, None)),
    ],
)
def test_a_default_gives_way_to_an_assignment(changes, expected):
    args = GRPOConfig(**EVALUATED, lr_scheduler_type="greedy")
    for name, value in changes.items():
        setattr(args, name, value)
    args.settle()
    assert (args.metric_for_best_model, args.greater_is_better, args.lr_scheduler_kwargs) == expected


def test_the_checkpoint_of_the_highest_reward_is_kept(make_trainer):
    def peaks_at_step_2(completions, trainer_state, **_):
        return [i % 2 - abs(trainer_state.global_step - 2) for i in range(len(completions))]

    settings = {"save_strategy": "steps", "load_best_model_at_end": True, "max_steps": 3, **EVALUATED}
    trainer = make_trainer(reward=peaks_at_step_2, eval_dataset=[{"prompt": "a"}], **settings)
    trainer.train()
    assert (Path(trainer.state.best_model_checkpoint).name, trainer.state.best_metric) == ("checkpoint-2", 0.5)


def test_a_gpu_that_torch_cannot_use_does_not_mean_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match=r"driver is too old.*Update the driver.*set use_cpu"):
        GRPOConfig()
    assert GRPOConfig(use_cpu=True).device.type == "cpu"


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("seed", -1, "a whole number of at least 0"),
        ("num_iterations", None, "a whole number of at least 1"),
        ("token_budget", 8.0, "a whole number of at least 1"),
        ("reward_workers", True, "a whole number of at least 1"),
        ("reward_timeout", 0, "a number above 0"),
        ("entropy_coef", float("inf"), "a finite number"),
    ],
)
def test_a_number_out_of_bounds(name, value, wanted):
    with pytest.raises(ValueError, match=f"{name}={value} is not valid. Use {wanted}."):
        GRPOConfig(**{name: value})


def test_the_config_imports_no_other_part_of_the_app_and_has_no_circle():
    imports = {}
    for path in Path(grpokit.config.__file__).parent.glob("*.py"):
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        if path.stem != "__init__":
            imports[f"grpokit.config.{path.stem}"] = [name for name in modules if name.split(".")[0] == "grpokit"]
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)
