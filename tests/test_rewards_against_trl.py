"""TRL's built-in rewards and its scoring with a reward model, as oracles."""

import inspect
import random

import pytest
import torch
import trl
import trl.rewards
from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

import grpokit.rewards
from grpokit.scoring.loading import load_rewards

NAMES = [name for name in trl.rewards.__all__ if not inspect.ismodule(getattr(trl.rewards, name))]
ANSWERS = [
    (r"\frac{1}{3}", r"So \boxed{\frac{2}{6}}."),
    (r"\frac{1}{3}", r"\boxed{0.333333}"),
    (r"\frac{1}{3}", r"\boxed{\frac{1}{2}}"),
    ("18", "It is 18"),
    ("18", "The final answer is $18$. I hope it is right."),
    ("9 * 2 = 18\n#### 18", r"\boxed{18 \text{ dollars}}"),
    ("1,200", r"\boxed{1.2E3}"),
    ("2/4", r"\boxed{50\%}"),
    ("7", r"\boxed{6}, no: \boxed{7}"),
    ("7", r"\boxed{7"),
    ("7", r"\boxed{3 + 4}"),
    ("7", r"\boxed{3 4}"),
    ("5", r"\boxed{5 \text{ million}}"),
    ("120", r"\boxed{5!}"),
    (r"$2^{2024}$", r"\boxed{4^{1012}}"),
    (r"$(x+1)^2$", r"\boxed{x^2+2x+1}"),
    (r"$\sin^2 x$", r"\boxed{1-\cos^2 x}"),
    (r"$y = 2x + 1$", r"\boxed{2x - y = -1}"),
    (r"$\{1, 2\}$", r"\boxed{2, 1}"),
    (r"$(-\infty, 3]$", r"\boxed{(-\infty, 3)}"),
    (r"$\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}$", r"\boxed{\begin{pmatrix} 1 \\ \frac12 \end{pmatrix}}"),
    (r"$\frac{\pi}{\sqrt{2}}$", r"\boxed{\frac{\sqrt{2}\pi}{2}}"),
    (r"$\text{Yes}$", r"\boxed{\text{yes}}"),
    ("no mathematics", r"\boxed{1}"),
    ("1", ""),
]


def chat(texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


def run(reward, completions, **arguments):
    extras = {}
    return reward(completions=completions, log_extra=extras.__setitem__, **arguments), extras


@pytest.mark.parametrize("name", NAMES)
def test_the_signature_starts_as_trls(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(func).parameters.values() if p.kind is not p.KEYWORD_ONLY]
        for func in (getattr(grpokit.rewards, name), getattr(trl.rewards, name))
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "frame", "options"),
    [
        ("accuracy_reward", "%s", {}),
        ("reasoning_accuracy_reward", r"<think>\boxed{7}</think>%s", {}),
        ("reasoning_accuracy_reward", "<think>%s", {}),
        ("reasoning_accuracy_reward", r"a@\boxed{7}@%s", {"reasoning_delimiters": ["!!", "@"]}),
    ],
)
def test_accuracy_and_its_logged_columns(name, frame, options):
    texts, arguments = [frame % text for _, text in ANSWERS], {"solution": [right for right, _ in ANSWERS], **options}
    expected = run(getattr(trl.rewards, name), chat(texts), **arguments)
    assert set(expected[0]) == ({0} if frame == "<think>%s" else {0, 1, None})
    assert run(getattr(grpokit.rewards, name), chat(texts), **arguments) == expected
    assert run(getattr(grpokit.rewards, name), texts, **arguments) == expected


def test_think_format():
    chance = random.Random(0)
    texts = ["".join(chance.choices(["<think>", "</think>", "a", "\n"], k=chance.randrange(6))) for _ in range(1000)]
    expected = trl.rewards.think_format_reward(chat(texts))
    assert 20 < sum(expected) < 980
    ours = grpokit.rewards.think_format_reward
    assert ours(chat(texts)) == ours(texts) == ours(texts, raw_prompts=["A:"] * 1000, raw_completions=texts) == expected


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("get_cosine_scaled_reward", (16,)),
        ("get_cosine_scaled_reward", (16, -3, -1, 2, 7)),
        ("get_repetition_penalty_reward", ()),
        ("get_repetition_penalty_reward", (1, -0.5)),
        ("get_soft_overlong_punishment", (16, 5)),
        ("get_soft_overlong_punishment", (16, 0)),
    ],
)
def test_length_and_repetition(name, settings):
    chance = random.Random(0)
    arguments = {
        "completions": chat(text for _, text in ANSWERS),
        "solution": [right for right, _ in ANSWERS],
        "completion_ids": [chance.choices([1, 2], k=length) for length in range(len(ANSWERS))],
    }
    ours, theirs = (getattr(module, name)(*settings) for module in (grpokit.rewards, trl.rewards))
    assert ours.__name__ == theirs.__name__
    assert ours(**arguments) == pytest.approx(theirs(**arguments), abs=1e-12)


@pytest.mark.parametrize("pad", ["~", None])
def test_a_reward_model_scores_text_and_chat(tmp_path, pad):
    letters = Tokenizer(models.WordLevel({word: i for i, word in enumerate("~$abcu:")}, unk_token=":"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token=pad, eos_token="$")
    tokenizer.chat_template = "{{ start }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}${% endfor %}"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=7, num_labels=1, initializer_range=0.3, eos_token_id=1, **sizes)
    torch.manual_seed(0)
    for name, kind in {"policy": AutoModelForCausalLM, "judge": AutoModelForSequenceClassification}.items():
        kind.from_config(config).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "chat_template_kwargs": {"start": "c"}}
    policy, judge, rows = str(tmp_path / "policy"), str(tmp_path / "judge"), Dataset.from_dict({"prompt": ["a"]})
    ours = load_rewards(judge, None, grpokit.GRPOConfig(str(tmp_path), **settings), [])
    theirs = trl.GRPOTrainer(policy, judge, trl.GRPOConfig(str(tmp_path), **settings), rows)
    assert ours.names == theirs.reward_func_names

    prompts, completions = ["a", "abcabc", "b"], ["bb", "c", ""]
    asked = [[{"role": "user", "content": prompt}] for prompt in prompts]
    for given, replies in [(prompts, completions), (asked, chat(completions))]:
        expected = theirs._calculate_rewards([{}] * 3, given, replies, [[]] * 3)[:, 0].tolist()
        assert ours.score({"prompts": given, "completions": replies}) == [pytest.approx(expected, abs=1e-5)]
