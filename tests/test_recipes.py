"""Each recipe, through `grpokit train`, with a tiny model and small batches."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.workloads import MODELS
from grpokit.cli import main
from grpokit.cli.flags import read_flags
from grpokit.config import GRPOConfig
from grpokit.rewards import answer_reward

RECIPES = Path(__file__).parent.parent / "examples/recipes"
# Prompts in a rollout, completions of each, and updates from it
SIZES = {"grpo": (16, 64, 1), "dr_grpo": (128, 8, 8), "dapo": (512, 16, 16), "gspo": (128, 8, 4)}
SMALL = "--per_device_train_batch_size 4 --num_generations 4 --max_completion_length 1 --max_steps 3 --logging_steps 1"
WORDS = ["so", "1", "2", "<end>"]  # so few that the model is often right; two numbers would be a hedge


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "so"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=template).save_pretrained("tiny")
    torch.manual_seed(0)
    shape = {"model_type": "llama", "vocab_size": len(WORDS), "eos_token_id": 3, "num_hidden_layers": 1}
    start = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS["tiny"] | shape))
    start.save_pretrained("tiny")

    def train(name, *flags):
        config = ["--config", str(RECIPES / f"{name}.yaml"), "--model_name_or_path", "tiny", "--output_dir", name]
        assert main(["train", *config, *SMALL.split(), "--save_strategy", "no", *flags]) == 0
        assert not torch.equal(AutoModelForCausalLM.from_pretrained(name).lm_head.weight, start.lm_head.weight)
        return json.loads(Path(name, "trainer_state.json").read_text())["log_history"]

    return train


@pytest.mark.parametrize("task", ["gsm8k", pytest.param("chain_sum", marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", SIZES)
def test_a_recipe_trains(train, method, task):
    answer = "Add them.\n#### {}" if task == "gsm8k" else "{}"
    rows = [{"question": f"{n + 1} - {n} + {n % 2} =", "answer": answer.format(1 + n % 2)} for n in range(16)]
    Path(f"{task}-train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    first = train(f"{method}-{task}", *(["--dataset_name", "gsm8k-train.jsonl"] if task == "gsm8k" else []))[0]
    assert 0 < first["rewards/answer_reward/mean"] < 1
    assert ("kl" in first, "sampling/kept_groups" in first) == (method == "grpo", method == "dapo")


@pytest.mark.parametrize("method", SIZES)
def test_a_recipe_has_the_stated_sizes_on_both_tasks(method, tmp_path):
    files = [RECIPES / f"{method}-{task}.yaml" for task in ("gsm8k", "chain_sum")]
    one, other = (yaml.safe_load(file.read_text()) for file in files)
    assert {name for name in one | other if one.get(name) != other.get(name)} == {"dataset_name", "dataset_config"}
    args = GRPOConfig(str(tmp_path), **read_flags(["--config", str(files[0])])[1])
    updates = args.steps_per_generation // args.gradient_accumulation_steps
    assert (args.generation_batch_size // args.num_generations, args.num_generations, updates) == SIZES[method]


@pytest.mark.slow
def test_the_recipes_train_on_reasoning_gyms_own_problems(train):
    subprocess.run(["uv", "run", "--script", RECIPES / "gym_rows.py"], check=True)
    files = [Path(f"chain_sum-{split}.jsonl") for split in ("train", "test")]
    training, held_out = ([json.loads(line) for line in file.read_text().splitlines()] for file in files)
    assert len(held_out) == 500
    assert not {row["question"] for row in training} & {row["question"] for row in held_out}
    answers = [row["answer"] for row in held_out]
    for error, score in ((0, 1), (1, 0)):
        assert set(answer_reward([f"So \\boxed{{{int(answer) + error}}}." for answer in answers], answers)) == {score}

    files[0].write_text("".join(json.dumps(row) + "\n" for row in training if row["answer"] in WORDS))
    for method in SIZES:
        assert train(f"{method}-chain_sum")[0]["rewards/answer_reward/mean"] > 0
