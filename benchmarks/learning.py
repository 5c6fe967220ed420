"""Whether grpokit and TRL learn alike: reward against steps and against seconds, over several seeds.

A small model is first taught two-digit addition by supervised steps until it is right about a quarter of the time. Each
run then starts from those weights. Both trainers share this process, and an untimed run of each comes first.
"""

import argparse
import copy
import json
import random
import statistics
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.step_run import Stopwatch, silence

SYMBOLS = ["<pad>", "<end>", *"0123456789+="]
SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
LIBRARIES = {"grpokit": "#0072B2", "trl": "#D55E00"}
START_ACCURACY = 0.25


def make_tokenizer() -> PreTrainedTokenizerFast:
    symbols = Tokenizer(models.WordLevel({symbol: i for i, symbol in enumerate(SYMBOLS)}, unk_token="<pad>"))
    symbols.pre_tokenizer, symbols.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=symbols, pad_token="<pad>", eos_token="<end>")


def problems(count: int, seed: int) -> list[dict[str, str]]:
    draws = random.Random(seed)
    pairs = [(draws.randrange(10, 50), draws.randrange(10, 50)) for _ in range(count)]
    return [{"prompt": f"{a}+{b}=", "solution": str(a + b)} for a, b in pairs]


def exact(completions: list[str], solution: list[str], **_: Any) -> list[float]:
    return [float(text == answer) for text, answer in zip(completions, solution, strict=True)]


def pretrain(tokenizer: PreTrainedTokenizerFast, device: str) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", vocab_size=len(SYMBOLS), bos_token_id=None, eos_token_id=1, **SHAPE)
    model = AutoModelForCausalLM.from_config(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(5000):
        texts = [f"{row['prompt']}{row['solution']}<end>" for row in problems(128, -1 - step)]
        ids = torch.tensor(tokenizer(texts)["input_ids"], device=device)
        logprobs = model(ids).logits[:, -4:-1].log_softmax(-1).gather(2, ids[:, -3:, None]).sum((1, 2))
        if logprobs.exp().mean() >= START_ACCURACY:
            model.zero_grad()
            return model.cpu()
        optimizer.zero_grad()
        (-logprobs.mean()).backward()
        optimizer.step()
    raise SystemExit("The supervised steps did not reach the starting accuracy.")


def run(library: str, start: Any, tokenizer: PreTrainedTokenizerFast, seed: int, steps: int) -> dict[str, list[float]]:
    module, stopwatch, on_gpu = import_module(library), Stopwatch(), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        args = module.GRPOConfig(
            folder,
            per_device_train_batch_size=256,
            max_completion_length=4,
            learning_rate=2e-4,
            max_steps=steps,
            seed=seed,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = Dataset.from_list(problems(32 * steps, seed))
        trainer = module.GRPOTrainer(copy.deepcopy(start), exact, args, dataset, None, tokenizer, None, [stopwatch])
        silence(trainer).train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    return {"reward": rewards, "seconds": [time - stopwatch.times[0] for time in stopwatch.times]}


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for library, colour in LIBRARIES.items():
        for seed, curve in enumerate(report[library]):
            style = {"color": colour, "alpha": 0.7, "linewidth": 1, "label": None if seed else library}
            by_step.plot(range(1, len(curve["reward"]) + 1), curve["reward"], **style)
            by_time.plot(curve["seconds"], curve["reward"], **style)
    by_step.set(xlabel="Step", ylabel="Share of sums right")
    by_time.set(xlabel="Seconds since the first step")
    by_step.legend(frameon=False)
    figure.suptitle(f"Two-digit addition, {len(report['trl'])} seeds each, on {report['device']}")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="write the curves here as JSON")
    parser.add_argument("--image", type=Path, help="draw them here as PNG")
    options, on_gpu, tokenizer = parser.parse_args(), torch.cuda.is_available(), make_tokenizer()
    start = pretrain(tokenizer, "cuda" if on_gpu else "cpu")
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU cores"
    }
    for library in LIBRARIES:
        run(library, start, tokenizer, 0, 2)
        report[library] = [run(library, start, tokenizer, seed, options.steps) for seed in range(options.seeds)]
        for seed, curve in enumerate(report[library]):
            first, last = curve["reward"][0], statistics.mean(curve["reward"][-10:])
            took = f"{curve['seconds'][-1]:.1f} s"
            print(f"{library}, seed {seed}: {first:.2f} at first, {last:.2f} in the last ten steps, {took}", flush=True)
    if options.output:
        options.output.write_text(json.dumps(report))
    if options.image:
        plot(report, options.image)


if __name__ == "__main__":
    main()
