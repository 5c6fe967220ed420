"""Train once unbroken and once through many kills, and print whether both end on the same bits.

Forking from one process saves each attempt the seconds that importing torch takes.
"""

import gc
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file
from tiny import PROMPTS, Recorder, make_model, make_tokenizer
from transformers import TrainerCallback

from grpokit import GRPOConfig, GRPOTrainer
from grpokit.checkpoint import folders

KILLS, STEPS = 20, 50
SETTINGS = {"num_generations": 4, "max_completion_length": 4, "num_iterations": 2, "learning_rate": 1e-2, "beta": 0.1}
SETTINGS |= {"sync_ref_model": True, "ref_model_sync_steps": 3, "use_adaptive_entropy": True, "entropy_target": 9.0}
SETTINGS |= {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 1, "use_cpu": True, "disable_tqdm": True}


def start(folder):
    """Fork a run, and return its process id once its first step has begun."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        assert os.read(reader, 1), "the run failed before its first step"
        return pid

    class Ready(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            os.write(writer, b".")

    try:
        args, rows = GRPOConfig(str(folder), **SETTINGS), [{"prompt": prompt} for prompt in PROMPTS]
        trainer = GRPOTrainer(make_model(), Recorder(), args, rows, None, make_tokenizer(), None, [Ready()])
        trainer.train(resume_from_checkpoint="auto")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def finish(folder):
    """The final weights, and the seconds that a step took."""
    pid, began = start(folder), time.perf_counter()
    assert os.waitpid(pid, 0)[1] == 0
    return load_file(folder / f"checkpoint-{STEPS}/model.safetensors"), (time.perf_counter() - began) / STEPS


torch.set_num_threads(1)
make_model()
gc.freeze()  # Or each fork's first collection would copy the whole heap.
whole, broken = Path(sys.argv[1]) / "whole", Path(sys.argv[1]) / "broken"
expected, seconds = finish(whole)
draws, steps = random.Random(0), [0]
for _ in range(KILLS):
    pid = start(broken)
    deadline = time.perf_counter() + draws.uniform(0, 2.5) * seconds
    # A machine that has sped up since the first run must not finish this one between two kills.
    while time.perf_counter() < deadline and max(folders.listed(broken), default=0) < steps[-1] + 2:
        time.sleep(0.0005)
    os.kill(pid, signal.SIGKILL)
    assert os.WIFSIGNALED(os.waitpid(pid, 0)[1])
    found = folders.listed(broken)
    assert all(folders.fault(folder) is None and (folder / folders.MANIFEST).exists() for folder in found.values())
    steps.append(max(found, default=0))
assert steps == sorted(steps), f"a finished checkpoint was lost: {steps}"
actual, _ = finish(broken)
print("same bits:", all(torch.equal(actual[name], weight) for name, weight in expected.items()))
