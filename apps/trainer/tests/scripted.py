"""A chat model that can spell any text, and a way to dictate what it samples."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<end>"
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SETTINGS = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.5,
    "max_grad_norm": 0.0,
    "shuffle_dataset": False,
    "bf16": False,
    "retry_seconds": 0,
    "use_cpu": True,  # Only the torch path can be dictated to.
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def byte_tokenizer(template=TEMPLATE, special=(END,)):
    """One token a byte, and one for "ok". The first special token ends a turn."""
    vocabulary = {piece: i for i, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ok"])}
    pieces = Tokenizer(models.BPE(vocabulary, [("o", "k")]))
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces, eos_token=special[0], pad_token="<pad>", bos_token="<s>"
    )
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.chat_template = template
    return tokenizer


def model_for(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    config = AutoConfig.for_model("llama", **sizes, **tokens, initializer_range=0.1, max_position_embeddings=4096)
    return AutoModelForCausalLM.from_config(config)


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def encode_turns(tokenizer, script):
    """A turn is text, which gets the end token, or its exact token ids."""
    return [[*tokenizer.encode(turn), tokenizer.eos_token_id] if isinstance(turn, str) else turn for turn in script]


def dictate(monkeypatch, tokenizer, scripts):
    """Make the engine draw these turns, a script for each row in order of admission, and then over again.

    Returns the draws by row and position, which a row that is sampled again repeats.
    """
    streams, ends, drawn = {}, {}, {}

    def draw(scores, keys, counts):
        places = list(zip(keys.tolist(), counts.tolist(), strict=True))
        for key, count in places:
            if key not in streams:
                streams[key] = iter(encode_turns(tokenizer, scripts[len(streams) % len(scripts)]))
            # The engine may draw just past a turn's end, and after drafts. A new turn starts behind a tool's result.
            if count > ends.get(key, -1) and (key, count - 1) not in places:
                turn = next(streams[key], [tokenizer.eos_token_id])
                drawn.update({(key, place): token for place, token in enumerate(turn, count)})
                ends[key] = count + len(turn)
        return torch.tensor([drawn.get(place, tokenizer.eos_token_id) for place in places])

    monkeypatch.setattr("grpokit_generation.steps.draw", draw)
    return drawn
