"""Unsloth without vLLM, as its users run it: `FastLanguageModel` under TRL's patched trainer.

It is no dependency of this project. Install it apart, and give `benchmarks.steps` that folder or interpreter.
"""

import copy
import gc
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from benchmarks.jobs import LORA_RANK, Job
from benchmarks.workloads import StepWorkload, build_model, placement

# Where Unsloth's defaults are not the workload's.
SETTINGS = {
    "beta": 0.0,
    "loss_type": "dapo",
    "mask_truncated_completions": False,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-6,
    "warmup_steps": 0,
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(job: Job, tokenizer: PreTrainedTokenizerFast) -> Any:
    """The workload's model with its adapter. Unsloth's fast paths come only with a model that it has loaded."""
    from unsloth import FastLanguageModel

    workload, (dtype, _) = job.workload, placement()
    assert job.model_folder is not None
    if not (job.model_folder / "tokenizer.json").exists():
        _save(workload, tokenizer, job.model_folder)
    checkpointing = "unsloth" if job.settings.get("gradient_checkpointing", True) else False
    model, _ = FastLanguageModel.from_pretrained(
        str(job.model_folder),
        max_seq_length=workload.prompt_tokens + workload.max_completion,
        dtype=dtype,
        load_in_4bit=job.four_bit,
        fast_inference=False,
        use_gradient_checkpointing=checkpointing,
    )
    if (rows := len(model.get_output_embeddings().weight)) != workload.vocab_size:
        raise RuntimeError(f"Unsloth has resized the vocabulary from {workload.vocab_size} to {rows} tokens.")
    model = FastLanguageModel.get_peft_model(
        model, r=LORA_RANK, target_modules=PROJECTIONS, use_gradient_checkpointing=checkpointing
    )
    model.generation_config.eos_token_id = list(workload.stop_token_ids)
    if job.force_graphs:
        from unsloth.models import _decode_graphs

        # It lists the families that it has tested. Qwen2 runs Llama's attention there, which is one of them.
        _decode_graphs._SUPPORTED_MODEL_TYPES.add(model.config.model_type)
    return model


def _save(workload: StepWorkload, tokenizer: PreTrainedTokenizerFast, folder: Path) -> None:
    build_model(workload.model, *placement(), workload.layers).save_pretrained(folder)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    # The loader adds tokens, and rows to the head, unless these two exist and differ from EOS.
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.unk_token = tokenizer.convert_ids_to_tokens(workload.vocab_size - 2)
    tokenizer.save_pretrained(folder)


def notes(trainer: Any) -> list[str]:
    """What really ran, since Unsloth changes settings and leaves its fast paths without an error."""
    args, sampling = trainer.args, trainer.generation_config
    lines = [
        ", ".join(f"{name} {version(name)}" for name in ("unsloth", "unsloth_zoo", "trl", "transformers")),
        f"{type(trainer).__name__}: {args.gradient_accumulation_steps} passes of {args.per_device_train_batch_size} "
        f"rows, checkpointing {args.gradient_checkpointing}, loss {args.loss_type}, beta {args.beta}",
        f"temperature {sampling.temperature}, top-k {sampling.top_k}, top-p {sampling.top_p}, min-p {sampling.min_p}, "
        f"{len(sampling.eos_token_id)} stop ids",
    ]
    for module in trainer.model.modules():
        if graphs := vars(module).get("_unsloth_decode_graphs"):
            lines.append(f"graphs: {graphs.captures} captures, {graphs.replays} replays, obstacle: {graphs.disabled}")
    return lines
