"""Time a packed forward and backward pass through decoder layers: stock, fused, and under `torch.compile`.

    python -m benchmarks.layers

The first passes of each variant include its compilation. Point TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR at empty
folders to see it cold.
"""

import argparse
import statistics
import time
from contextlib import ExitStack

import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AttentionInterface, Qwen2Config, Qwen2ForCausalLM
from transformers.models.qwen2.modeling_qwen2 import apply_rotary_pos_emb

from grpokit_packing import FusedLayers, pack, packed_attention

QWEN_1_5B = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
VARIANTS = ("stock", "fused", "compiled-layer", "compiled-halves")
TOKENS = (1024, 4096, 16384, 32768)
PROMPT, GROUP, REPEATS = 128, 8, 15


def before_attention(layer, hidden, cos, sin):
    attention, x = layer.self_attn, layer.input_layernorm(hidden)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    query, key, value = (linear(x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for linear in projections)
    return *apply_rotary_pos_emb(query, key, cos, sin), value


def after_attention(layer, hidden, mixed):
    hidden = hidden + layer.self_attn.o_proj(mixed.flatten(2))
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def compile_halves(layer, attend):
    """The best case for the compiler: one whole graph on each side of packed attention, which it cannot trace."""
    before, after = (torch.compile(half, dynamic=True, fullgraph=True) for half in (before_attention, after_attention))

    def forward(hidden, attention_mask, position_embeddings, packed_layout, **_):
        heads = before(layer, hidden, *position_embeddings)
        mixed, _ = attend(layer.self_attn, *heads, attention_mask, packed_layout=packed_layout)
        return after(layer, hidden, mixed)

    layer.forward = forward


def switch_on(variant, model, stack):
    if variant == "fused":
        fused = FusedLayers(model)
        assert fused.unsupported_reason is None, fused.unsupported_reason
        stack.enter_context(fused.active())
    stack.enter_context(packed_attention(model))
    name = model.config._attn_implementation
    attend = AttentionInterface()[name]
    for layer in model.model.layers:
        if variant == "compiled-layer":
            AttentionInterface.register(name, torch.compiler.disable(attend))
            layer.compile(dynamic=True)
        elif variant == "compiled-halves":
            compile_halves(layer, attend)


def seconds_of_a_pass(model, tokens):
    groups = max(1, tokens // 4096)
    length = (tokens // groups - PROMPT) // GROUP + 1
    batch = pack([[1] * PROMPT] * groups, [torch.randint(512, (GROUP, length)).tolist()] * groups)[0].to("cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    loss = model.model(**batch.model_inputs()).last_hidden_state.sum()
    if loss.requires_grad:
        loss.backward()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--lora", action="store_true", help="train adapters of rank 16 on every linear layer")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {args.layers} layers; ms a pass at about {TOKENS} tokens")
    for variant in args.variants:
        with torch.device("cuda"):
            config = Qwen2Config(vocab_size=512, num_hidden_layers=args.layers, **QWEN_1_5B)
            model = Qwen2ForCausalLM(config)
        if args.lora:
            inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear"), model)
        model.bfloat16()
        with ExitStack() as stack:
            start = time.perf_counter()
            switch_on(variant, model, stack)
            for tokens in TOKENS:
                seconds_of_a_pass(model, tokens)
            with torch.no_grad():  # as for old or reference log-probs
                seconds_of_a_pass(model, TOKENS[0])
            warm_up = time.perf_counter() - start
            torch.cuda.reset_peak_memory_stats()
            # Every pass has another number of tokens, as in training.
            times = [[seconds_of_a_pass(model, size + 40 * i) for i in range(REPEATS)] for size in TOKENS]
        medians = " ".join(f"{1000 * statistics.median(row):7.2f}" for row in times)
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"{variant:16} {medians}   first passes {warm_up:5.1f} s   peak {peak:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
