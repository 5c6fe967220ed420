import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    KernelConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.integrations import hub_kernels

from grpokit_rewards import RewardModel

WORDS = ["~", "^", "$", *"abcdefu:"]
PROMPTS = ["a", "abcdef", "b", "cc", "fedcba"]
COMPLETIONS = ["b$", "abcabcabc", "", "d$$", "e"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}


def make_tokenizer(**special):
    letters = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token=":"))
    letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=letters, **{"pad_token": "~", "eos_token": "$", **special})


def make_model(family="llama", kind=AutoModelForSequenceClassification, **changes):
    settings = {"vocab_size": len(WORDS), "intermediate_size": 16, "num_labels": 1, "initializer_range": 0.3, **SIZES}
    tokens = {"pad_token_id": 0 if "bert" in family or family == "fnet" else None, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    return kind.from_config(AutoConfig.for_model(family, **settings | tokens | changes))


def alone(model, text):
    with torch.no_grad():
        return model.eval()(torch.tensor([[WORDS.index(letter) for letter in text]])).logits[0, 0].item()


def shapes_seen(model):
    shapes = []
    model.register_forward_pre_hook(lambda _, __, given: shapes.append(given["input_ids"].shape), with_kwargs=True)
    return shapes


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 2.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize("special", [{}, {"pad_token": None}, {"pad_token": None, "eos_token": None}], ids=str)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("bert", {}),
        ("fnet", {}),
        ("llama", {"rope_parameters": LONG_ROPE, "max_position_embeddings": 64}),
    ],
)
def test_a_score_is_that_of_its_text_alone(family, changes, special):
    model = make_model(family, **changes).train()
    prompts, completions = [*PROMPTS, "a"], [*COMPLETIONS, "bc" * (20 if changes else 2)]
    scores = RewardModel(model, make_tokenizer(**special))(prompts, completions)
    expected = [alone(model, prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
    assert scores == pytest.approx(expected, abs=1e-5)
    assert len({round(score, 3) for score in scores}) > 3


def test_batches_are_sorted_by_length_and_keep_to_the_budget():
    model = make_model()
    reward = RewardModel(model, make_tokenizer(padding_side="left"), max_batch_tokens=14)
    shapes = shapes_seen(model)
    model.register_forward_hook(lambda _, __, output: shapes.append(output.logits.requires_grad))
    reward(PROMPTS, COMPLETIONS)
    assert shapes == [(1, 15), False, (2, 7), False, (2, 3), False]


def test_chat_goes_through_the_reward_models_template():
    model, tokenizer = make_model(), make_tokenizer()
    chat = [[{"role": "user", "content": "b"}]], [[{"role": "assistant", "content": "c"}]]
    with pytest.raises(ValueError, match="has no chat template"):
        RewardModel(model, tokenizer)(*chat)
    tokenizer.chat_template = "{{ start }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}${% endfor %}"
    scores = RewardModel(model, tokenizer, chat_template_kwargs={"start": "f"})(*chat)
    assert scores == pytest.approx([alone(model, "fu:b$a:c$")], abs=1e-6)


@pytest.mark.parametrize(("family", "kept"), [("gpt2", 31), ("bert", 31), ("roberta", 30), ("llama", 48)])
def test_a_text_beyond_a_table_of_positions_loses_its_start(family, kept, caplog):
    model, text = make_model(family), "abcdef" * 8
    scores = RewardModel(model, make_tokenizer(bos_token="^"))(["^"] * 2, [text] * 2)
    assert scores == pytest.approx([alone(model, "^" + text[-kept:])] * 2, abs=1e-5)
    assert caplog.text.count("A text of 49 tokens exceeds") == 1


def test_a_folder_gives_the_model_the_tokenizer_and_the_name(tmp_path):
    model = make_model()
    for part in (model, make_tokenizer()):
        part.save_pretrained(tmp_path / "judge")
    reward = RewardModel(f"{tmp_path}/judge/", device="cpu", model_kwargs={"dtype": "float64"})
    assert reward.__name__ == "judge"
    assert reward(["a"], ["b"]) == pytest.approx([alone(model.double(), "ab")], abs=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": AutoModelForCausalLM}, "is a LlamaForCausalLM, so its scores would be random"),
        ({"kind": AutoModel}, "no weights for score.weight"),
        ({"num_labels": 3}, "has 3 labels"),
        ({}, "tokenizer.*reward_processing_classes"),
    ],
)
def test_a_folder_that_cannot_score(tmp_path, changes, message):
    make_model(**changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        RewardModel(tmp_path)


def test_what_is_not_a_reward_model(tmp_path):
    for model, tokenizer, message in [
        (tmp_path / "absent", None, "Cannot load the reward model"),
        (make_model(), None, "has no tokenizer"),
        (make_model(), "gpt2", "tokenizer is a str"),
        (make_model(kind=AutoModelForCausalLM), make_tokenizer(), "gives no score for a whole text"),
        (torch.nn.Linear(1, 1), None, "Linear is not a transformers model"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            RewardModel(model, tokenizer)


def test_the_tokenizer_is_public_whether_given_or_loaded(tmp_path):
    for part in (make_model(), make_tokenizer(bos_token="^")):
        part.save_pretrained(tmp_path)
    given = make_tokenizer()
    assert RewardModel(tmp_path, given).tokenizer is given
    assert RewardModel(tmp_path).tokenizer.bos_token == "^"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"use_kernels": None}, False),
        ({"use_kernels": False}, False),
        ({"use_kernels": True}, True),
        ({"kernel_config": KernelConfig({})}, True),
    ],
)
def test_hub_kernels_load_only_on_request(tmp_path, monkeypatch, options, expected):
    for part in (make_model(), make_tokenizer()):
        part.save_pretrained(tmp_path)
    requests = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *rest: requests.append(use))
    RewardModel(tmp_path, model_kwargs=options)
    assert requests == [expected]


@pytest.mark.parametrize("given", ["name", "instance", "instance on the GPU"])
def test_a_model_on_a_gpu_fetches_no_kernel(tmp_path, monkeypatch, given):
    kernels = pytest.importorskip("kernels")
    for part in (make_model(), make_tokenizer()):
        part.save_pretrained(tmp_path)

    def offline(repository):
        raise ConnectionError("A kernel was fetched.")

    def move(*arguments):
        monkeypatch.setattr(hub_kernels, "get_device_type", lambda device: "cuda", raising=False)

    monkeypatch.setattr(kernels.LayerRepository, "load", offline)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(PreTrainedModel, "to", move)
    model = tmp_path if given == "name" else AutoModelForSequenceClassification.from_pretrained(tmp_path).train()
    if given != "instance":
        move()
    scores = RewardModel(model, device="cuda")(["a"], ["b"])
    assert scores == pytest.approx([alone(make_model(), "ab")], abs=1e-6)
