"""Tiny models, a tokenizer and an independent statement of the GRPO gradient."""

import string
from contextlib import contextmanager

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["<pad>", "<eos>", "<turn>", *string.digits, *"abcdefghijklmnopq +?:"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a:{{ opening | default('') }}{% endif %}"
)
STOP_IDS = (1, 2, 3, 4)  # the tokenizer's, the end of a turn, and two more from the generation config
PROMPTS = ["1 + 2?", "a", "12 + 30 + 4?", "b c d", "77?", "9 + 9 + 9 + 9?", "e f", "3?"]

_ROTARY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_GQA = {**_ROTARY, "num_key_value_heads": 1, "head_dim": 16}
_DELTA = {**_GQA, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
_DELTA |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
_EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
_GEMMA4 |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "initializer_range": 0.4}
_GEMMA4 |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": len(WORDS)}
FAMILIES = {
    "qwen2": _GQA,
    "llama": _GQA,
    "qwen3": _GQA,
    "mistral": {**_GQA, "sliding_window": 4},
    "gemma2": {**_GQA, "sliding_window": 4, "final_logit_softcapping": 1.0, "attn_logit_softcapping": 0.1},
    "gemma3_text": {**_GQA, "sliding_window": 4},
    "granite": {**_ROTARY, "logits_scaling": 0.25},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64},
    "gpt_neox": _ROTARY,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": {**_GQA, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS,
    "mixtral": {**_GQA, "num_local_experts": 4, "experts_implementation": "eager"},
    "qwen3_moe": _GQA | _EXPERTS,
    "olmoe": _ROTARY | _EXPERTS,
    "gpt_oss": {**_GQA, **_EXPERTS, "num_local_experts": 4, "sliding_window": 4},
    "gemma4_text": _GQA | _GEMMA4,
}

SETTINGS = {
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 12,
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "bf16": False,
    "retry_seconds": 0,
}
TRAINER_ARGUMENTS = (
    "eval_dataset",
    "callbacks",
    "peft_config",
    "optimizers",
    "quantization_config",
    "tools",
    "environment_factory",
    "reward_processing_classes",
    "rollout_func",
    "policy_loss_func",
    "advantage_func",
    "compute_metrics",
)


def make_tokenizer():
    letters = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?"))
    letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>", eos_token="<eos>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def make_model(family="qwen2", **changes):
    settings = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "initializer_range": 0.1}
    settings |= FAMILIES[family] | changes
    loading = {name: settings.pop(name) for name in list(settings) if name.endswith("_implementation")}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=len(WORDS), **settings), **loading)
    model.generation_config.eos_token_id = [1, 3, 4]  # With several stop tokens, lengths vary.
    return model


def with_unknown_routers():
    """Mixtral, whose routers run code of their own that computes the same."""
    model = make_model("mixtral")
    for layer in model.model.layers:

        class OwnRouter(type(layer.mlp.gate)):
            def forward(self, hidden):
                return super().forward(hidden)

        layer.mlp.gate.__class__ = OwnRouter
    return model


class Recorder:
    """A reward that varies within groups and remembers what it was called with."""

    def __init__(self, score=lambda prompt, ids: sum(ids) % 11 / 5):
        self.score, self.calls = score, []

    def __call__(self, **arguments):
        self.calls.append(arguments)
        return [self.score(*row) for row in zip(arguments["prompts"], arguments["completion_ids"], strict=True)]

    def rows(self, call, group_size=4):
        """(prompt ids, completion ids, advantage) of one rollout."""
        prompts, completions = self.calls[call]["prompts"], self.calls[call]["completion_ids"]
        scores = [self.score(*row) for row in zip(prompts, completions, strict=True)]
        rewards = torch.tensor(scores, dtype=torch.float64).view(-1, group_size)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        prompt_ids = [[WORDS.index(letter) for letter in prompt] for prompt in prompts]
        return list(zip(prompt_ids, completions, advantages.flatten().tolist(), strict=True))


def logprobs(model, prompt, completion, temperature):
    ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].double()
    return (logits / temperature).log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def sgd_step(model, rows, args, olds=None, reference=None):
    """One plain SGD step of GRPO, one row at a time. `olds` holds the model that sampled each row."""
    model.eval().zero_grad()
    sampled = [(*row, old) for row, old in zip(rows, olds or [model] * len(rows), strict=True)]
    kept = [row for row in sampled if row[1][-1] in STOP_IDS or not args.mask_truncated_completions]
    tokens = sum(len(row[1]) for row in kept)
    for prompt, completion, advantage, old in kept:
        now = logprobs(model, prompt, completion, args.temperature)
        log_ratio = now - logprobs(old, prompt, completion, args.temperature).detach()
        ratio = (log_ratio.mean() if args.importance_sampling_level == "sequence" else log_ratio).exp()
        clipped = ratio.clamp(1 - args.epsilon, 1 + (args.epsilon_high or args.epsilon))
        loss = -torch.minimum(ratio * advantage, clipped * advantage).expand_as(now)
        if args.beta:
            gap = logprobs(reference, prompt, completion, args.temperature).detach() - now
            loss = loss + args.beta * (gap.exp() - gap - 1) * log_ratio.exp()
        divisors = {"grpo": len(rows) * len(completion), "dr_grpo": len(rows) * args.max_completion_length}
        (loss.sum() / divisors.get(args.loss_type, tokens)).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= args.learning_rate * parameter.grad


@contextmanager
def own_mlp_runs(model):
    """Lists each run of the model's own MLPs that records a gradient. A fused layer does not call them."""
    mlps, runs = [module for name, module in model.named_modules() if name.endswith(".mlp")], []

    def record(module, _):
        if module in mlps and torch.is_grad_enabled():
            runs.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield runs


def flat(model):
    return torch.cat([parameter.detach().double().cpu().flatten() for parameter in model.parameters()])


def update_error(trained, expected, start):
    """The distance between two updates from the same start, relative to the expected one."""
    update = flat(expected) - flat(start)
    assert update.norm() > 1e-4, "the expected update is too small to compare with"
    return float((flat(trained) - flat(expected)).norm() / update.norm())
