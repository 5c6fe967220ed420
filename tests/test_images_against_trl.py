"""Given the same completions of the same images, TRL's trainer and ours must reach the same weights."""

import copy
import random

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig
from test_against_trl import SHARED, assert_same, checksum, flat
from transformers import set_seed

import grpokit
from apps.trainer.tests.vision import chat, make_vlm, picture

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental feature")

ONE_EACH = [{"prompt": chat("go"), "image": picture(seed)} for seed in range(4)]
ANY_NUMBER = [{"prompt": chat("go"), "images": list(map(picture, seeds))} for seeds in ([0, 1], [], [2], [4])]


def train(library, folder, rows, processor, beta, **arguments):
    draws, seen = random.Random(0), []

    def rollout(prompts, trainer):
        seen.append(prompts)
        encode = trainer.processing_class.apply_chat_template
        ids = [encode(copy.deepcopy(prompt), add_generation_prompt=True, tokenize=True)[0] for prompt in prompts]
        rows = [[draws.randrange(200) for _ in range(draws.randint(1, 6))] for _ in prompts]
        return {
            "prompt_ids": ids,
            "completion_ids": [[*row, processor.tokenizer.eos_token_id] for row in rows],
            "logprobs": None,
        }

    args = library.GRPOConfig(
        str(folder / library.__name__), **SHARED, num_iterations=2, beta=beta, shuffle_dataset=False
    )
    data = Dataset.from_list(rows)
    trainer = library.GRPOTrainer(str(folder / "model"), checksum, args, data, rollout_func=rollout, **arguments)
    start = flat(trainer.model)
    trainer.train()
    return (flat(trainer.model) - start, trainer.state.log_history[: args.max_steps]), seen


@pytest.mark.parametrize(
    ("name", "rows", "lora"),
    [
        ("qwen3_vl", ANY_NUMBER, False),
        ("gemma3", ONE_EACH, False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3_vl", ONE_EACH, True),
                ("qwen2_5_vl", ANY_NUMBER, False),
                ("qwen3_5", ONE_EACH, False),
                ("gemma4", ONE_EACH, False),
                ("idefics3", ONE_EACH, False),
                ("llava_next", ONE_EACH, False),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_weights_end_where_trls_do(tmp_path, name, rows, lora):
    model, processor = make_vlm(name)
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    runs, beta = [], 0.0 if name == "gemma4" else 0.1  # TRL cannot load its reference.
    for library in (grpokit, trl):
        set_seed(42)
        adapter = {"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=64)} if lora else {}
        runs.append(train(library, tmp_path, rows, processor, beta, **adapter))
    (ours, our_prompts), (theirs, their_prompts) = runs
    assert_same(ours, theirs, {})
    assert repr(our_prompts).count("PIL.") == repr(their_prompts).count("PIL.") > 0
