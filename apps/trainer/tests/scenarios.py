"""Runs that must come out the same on any number of ranks.

As a script under torchrun, `scenarios.py FOLDER NAME:MODE...` plays them and leaves each rank's results in FOLDER.
"""

import gc
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from peft import LoraConfig
from tiny import (
    PROMPTS,
    SETTINGS,
    TRAINER_ARGUMENTS,
    Recorder,
    make_model,
    make_tokenizer,
    own_mlp_runs,
    with_unknown_routers,
)
from transformers import TrainerCallback
from vision import chat, make_vlm, picture

from grpokit import GRPOConfig, GRPOTrainer
from grpokit.distributed.tensors import is_sharded, local, whole
from grpokit.model.policy import Policy
from grpokit_packing import layers

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
LORA = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "target_modules": "all-linear"}
ADAM = {"optim": "adamw_torch", "learning_rate": 1e-2, "adam_epsilon": 1e-3, "lr_scheduler_type": "linear"}
SAVED = {**ADAM, "max_steps": 5, "save_strategy": "steps", "save_steps": 3, "num_iterations": 2, "beta": 0.1}
SAVED |= {"sync_ref_model": True, "ref_model_sync_steps": 2, "use_adaptive_entropy": True, "entropy_target": 9.0}
SHORT = {"max_steps": 1, "max_completion_length": 3, "beta": 0.1, "checkpointed_layers": 1}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "save_total_limit": 1}


def one_row(completion_ids, prompts, **_):
    """Only the first group of the dataset has any signal, so a rank is left with little or nothing to compute."""
    return [len(ids) * (prompt == PROMPTS[0]) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def half_flat(completion_ids, prompts):
    return [sum(ids) * (prompt in PROMPTS[::2]) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def falling(completion_ids, trainer_state, log_metric, log_extra):
    log_metric("longest", 7)
    log_extra("unpicklable", [lambda: None] * len(completion_ids))
    return [sum(ids) % 3 - 10 * trainer_state.global_step for ids in completion_ids]


def short_and_long(prompts, trainer):
    """One rank's rollout ends at token 2 and the other's at 50, through `generate`."""
    rows = []
    for member, prompt in enumerate(prompts):
        ids, length = trainer.processing_class(prompt)["input_ids"], 2 if prompt == PROMPTS[0] else 50
        start = torch.tensor([[*ids, 5 + member % 4]], device=trainer.model.device)
        row = trainer.model.generate(start, do_sample=False, min_new_tokens=length - 1, max_new_tokens=length - 1)
        rows.append((ids, row[0, len(ids) :].tolist()))
    return {"prompt_ids": [ids for ids, _ in rows], "completion_ids": [ids for _, ids in rows], "logprobs": None}


def head_only():
    model = make_model().requires_grad_(False)
    model.lm_head.requires_grad_(True)
    return model


def with_images(name, **settings):
    """One text with different images. In the first step only one rank has an image, and in the second none."""
    model, processor = make_vlm(name)
    seeds = [0, None, None, None, 2, 4]
    rows = [{"prompt": chat(), "image": None if seed is None else picture(seed)} for seed in seeds]
    return {"model": model, "processor": processor, "rows": rows, "shuffle_dataset": False, **settings}


ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SAME = {
    "plain": lambda: {"max_grad_norm": 0.5, "token_budget": 24, "model": make_model(tie_word_embeddings=True)},
    "one-group": lambda: {"num_generations": 8, "loss_type": "grpo", "scale_rewards": "batch"},
    "short-epoch": lambda: {"rows": ROWS[:7], "batch": 12, "loss_type": "bnpo", "max_steps": 4},
    "idle-rank": lambda: {"reward": one_row, "rows": ROWS[:4], "shuffle_dataset": False, "token_budget": 16},
    "masked": lambda: {"mask_truncated_completions": True, "max_completion_length": 2},
    "off-policy": lambda: {"steps_per_generation": 2, "num_iterations": 2, "beta": 0.1, "use_vllm": True},
    "lora": lambda: {
        "peft_config": LoraConfig(**LORA),
        "beta": 0.1,
        "gradient_checkpointing_kwargs": {"use_reentrant": True},
    },
    "entropy": lambda: {"top_entropy_quantile": 0.55, "entropy_coef": 0.1, "gradient_checkpointing": True},
    "unpacked": lambda: {"model": make_model("bloom"), "importance_sampling_level": "sequence"},
    "experts": lambda: {"model": make_model("mixtral"), "router_aux_loss_coef": 0.5, "num_iterations": 2},
    "unknown-routers": lambda: {"model": with_unknown_routers(), "router_aux_loss_coef": 0.5, "per_device": 2},
    "unrecorded-routes": lambda: {"model": make_model("olmoe"), "routing_replay": False, "token_budget": 24},
    "sinks": lambda: {"model": make_model("gpt_oss"), "peft_config": LoraConfig(**LORA | ON_EXPERTS), "beta": 0.1},
    "borrowed-keys": lambda: {"model": make_model("gemma4_text"), "gradient_checkpointing": True},
    "delta-rule": lambda: {"model": make_model("qwen3_5_text"), "beta": 0.1, "checkpointed_layers": 1},
    "short-conv": lambda: {"model": make_model("lfm2"), "peft_config": LoraConfig(**LORA), "token_budget": 24},
    "images": lambda: with_images("qwen3_vl", weight_decay=0.5, beta=0.1),
    "reused-images": lambda: with_images("gemma3", num_iterations=2, max_steps=6, checkpointed_layers="all"),
    "padded-images": lambda: with_images("llava_next", token_budget=40),
    "head-only": lambda: {"model": head_only()},
    "generate": lambda: {"rollout_func": short_and_long, "shuffle_dataset": False, "max_steps": 1},
    "best": lambda: {
        "reward": falling,
        "eval_dataset": ROWS[:3],
        "eval_strategy": "steps",
        "eval_steps": 1,
        **BEST,
        "save_strategy": "steps",
        "save_steps": 1,
        "log_completions": True,
        "per_device_eval_batch_size": 1,
    },
    "refilled": lambda: {"reward": half_flat, "dynamic_sampling": True, "reward_workers": 2, "num_iterations": 2},
    "chunked": lambda: {"num_generations": 8, "reward_workers": 2, "reward_chunk_size": 3, "max_steps": 1},
    "saved": lambda: SAVED,
}


def build(folder, mode="ddp", model=None, reward=None, rows=ROWS, batch=8, per_device=None, **settings):
    """`batch` counts the completions of a step on all ranks."""
    arguments = {name: settings.pop(name) for name in TRAINER_ARGUMENTS if name in settings}
    processing = settings.pop("processor", None) or make_tokenizer()
    size = per_device or batch // RANKS
    geometry = {"per_device_train_batch_size": size, "gradient_accumulation_steps": batch // (size * RANKS)}
    run = {"output_dir": str(folder), "max_steps": 3, "use_cpu": True, "fsdp": mode == "fsdp" or None}
    args = GRPOConfig(**SETTINGS | run | geometry | settings)
    model = make_model() if model is None else model
    return GRPOTrainer(model, reward or Recorder(), args, rows, processing_class=processing, **arguments)


def weights(trainer):
    return torch.cat([whole(weight).double().cpu().flatten() for weight in trainer.model.parameters()])


def train(trainer, resume=None):
    start, error, stored = weights(trainer), None, [*trainer.model.parameters()]
    try:
        trainer.train(resume_from_checkpoint=resume)
    except (Exception, SystemExit) as raised:
        error = " ".join([repr(raised), *getattr(raised, "__notes__", ())])
    calls = getattr(trainer.reward_funcs[0], "calls", [])
    return {
        "start": start,
        "weights": weights(trainer),
        "error": error,
        "logs": trainer.state.log_history,
        "completions": [call["completion_ids"] for call in calls],
        "world": dist.get_world_size() if dist.is_initialized() else 1,
        "sharded": [is_sharded(weight) for weight in stored],
        "held": sum(local(weight).numel() for weight in stored),
    }


def resumed(folder, mode):
    """From a checkpoint of either kind, with the batch spread in another way."""
    source = folder.parent / f"saved-{'ddp' if mode == 'fsdp' else 'fsdp'}" / "checkpoint-3"
    return train(build(folder, mode, per_device=2, **SAVED), source)


def same_bits(folder, mode):
    settings = {**SAVED, "bf16": True, "learning_rate": 1e-4}
    first = build(folder, mode, make_model().bfloat16(), **settings)
    unbroken = train(first)
    first.save_model(folder / "final")
    again = build(folder / "again", mode, make_model().bfloat16(), **settings)
    return {**train(again, folder / "checkpoint-3"), "unbroken": unbroken["weights"]}


def in_step(step, action):
    """A reward that does something else on the last rank, in that step."""

    def reward(completion_ids, trainer_state, log_metric):
        if trainer_state.global_step + 1 == step and RANK == RANKS - 1:
            action(log_metric)
        return [sum(ids) % 11 / 5 for ids in completion_ids]

    return reward


def raises(_):
    raise KeyError("no such answer")


def not_finite(folder, mode, steps=(3,), **settings):
    trainer, loss = build(folder, mode, **ADAM, **settings), Policy.loss

    def poisoned(policy, micro):
        output = loss(policy, micro)
        if RANK == RANKS - 1 and trainer.state.global_step + 1 in steps:
            output.loss.register_hook(lambda gradient: gradient * torch.nan)
        return output

    with mock.patch.object(Policy, "loss", poisoned):
        return train(trainer)


def out_of_memory(folder, mode):
    loss, failures = Policy.loss, [torch.OutOfMemoryError("full")] * (RANK == RANKS - 1)

    def failing(policy, micro):
        if failures:
            raise failures.pop()
        return loss(policy, micro)

    with mock.patch.object(Policy, "loss", failing):
        return train(build(folder, mode, **SAME["entropy"]()))


class StopsAlone(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = control.should_training_stop = RANK == RANKS - 1 and state.global_step == 2


class CountsCollectives(TrainerCallback):
    """Of the second step and its log."""

    def __init__(self):
        self.profile, self.worlds = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]), []

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step:
            self.profile.start() if state.global_step == 1 else self.profile.stop()

    def on_log(self, args, state, control, **kwargs):
        self.worlds.append(args.world_size)


def counted(folder, mode, **settings):
    counter = CountsCollectives()
    result = train(build(folder, mode, callbacks=[counter], **settings))
    names = [event.name for event in counter.profile.events() if event.name.startswith("c10d::")]
    return {**result, "collectives": names, "worlds": counter.worlds}


def different_seeds(folder, mode):
    model = make_model()
    with torch.no_grad():
        model.lm_head.weight.add_(RANK * torch.randn_like(model.lm_head.weight))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return train(build(folder, mode, model, optimizers=(optimizer, None), **SAME["masked"]()))


def own_folders(folder, mode):
    """As in a script that puts the time into output_dir. The adapter's base was never stored."""
    trainer = build(folder / f"rank-{RANK}", mode, peft_config=LoraConfig(), save_strategy="steps", save_steps=1)
    result = train(trainer)
    trainer.save_model()
    with torch.no_grad():
        return {**result, "logits": trainer.model(torch.tensor([[5, 6, 7]])).logits}


def killed_once(folder, mode):
    def die(_):
        if not (mark := folder.with_suffix(".killed")).exists():
            mark.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)

    return train(build(folder, mode, reward=in_step(5, die), overwrite_output_dir=True, **SAVED))


def stuck(folder, mode):
    """The last rank fails while the others are far from any meeting."""

    def reward(completion_ids):
        if RANK < RANKS - 1:
            time.sleep(600)
        folder.with_suffix(".failed").write_text(str(time.time()))
        raise KeyError("no such answer")

    build(folder, mode, reward=reward, batch=16).train()


def fused_layers(folder, mode):
    """In Triton's interpreter, on CPUs. The first layer is checkpointed."""
    from triton_harness import mend_interpreter

    mend_interpreter()
    with mock.patch.object(layers, "kernels_serve", return_value=True):
        trainer = build(folder, mode, **SHORT)
    with own_mlp_runs(trainer.model) as runs:
        return {**train(trainer), "off": trainer.fast_paths["Fused layers"], "unfused": len(runs)}


def on_gpu(folder, mode):
    model = make_model(
        hidden_size=128, intermediate_size=256, num_attention_heads=4, head_dim=32, initializer_range=0.05
    )
    trainer = build(folder, mode, model, batch=32, use_cpu=False, bf16=True)
    off = [name for name, reason in trainer.fast_paths.items() if reason]
    return {**train(trainer), "off": off, "backend": str(dist.get_backend()) if dist.is_initialized() else None}


OTHERS = {
    "on-gpu": on_gpu,
    "fused-layers": fused_layers,
    "resumed": resumed,
    "counted": counted,
    "same-bits": same_bits,
    "extra-key": lambda folder, mode: train(build(folder, mode, reward=in_step(2, lambda log: log("rare", 5)))),
    "raises": lambda folder, mode: train(build(folder, mode, reward=in_step(3, raises))),
    "terminated": lambda folder, mode: train(
        build(folder, mode, reward=in_step(3, lambda _: signal.raise_signal(signal.SIGTERM)))
    ),
    "two-steps": lambda folder, mode: train(build(folder, mode, callbacks=[StopsAlone()], **ADAM)),
    "nan-once": not_finite,
    "nan-fp16": lambda folder, mode: not_finite(folder, mode, steps=(1,), max_steps=1, fp16=True),
    "nan-always": lambda folder, mode: not_finite(folder, mode, steps=range(9), max_steps=9),
    "out-of-memory": out_of_memory,
    "different-seeds": different_seeds,
    "other-rows": lambda folder, mode: train(build(folder, mode, rows=ROWS[:: -1 if RANK else 1], num_generations=8)),
    "fewer-rows": lambda folder, mode: train(build(folder, mode, rows=ROWS[RANK:])),
    "own-folders": own_folders,
    "killed-once": killed_once,
    "stuck": stuck,
}


def play(name, folder, mode="ddp"):
    return OTHERS[name](folder, mode) if name in OTHERS else train(build(folder, mode, **SAME[name]()))


if __name__ == "__main__":
    for job in sys.argv[2:]:
        name, mode = job.split(":")
        print(job, flush=True)
        gc.freeze()  # as between tests
        torch.save(play(name, Path(sys.argv[1], f"{name}-{mode}"), mode), Path(sys.argv[1], f"{name}-{mode}-{RANK}.pt"))
    dist.destroy_process_group()
    gc.unfreeze()
