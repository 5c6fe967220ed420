"""GRPO from the packages alone, with no Trainer. It teaches a model to write digits.

python examples/plain_loop.py [MODEL] [STEPS] [LEARNING_RATE]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpokit_checkpointing import autocast
from grpokit_generation import Sampler, SamplingConfig
from grpokit_loss import LossBatch, Objective, group_advantages, grpo_loss, head_of, row_weights
from grpokit_packing import pack, packed_attention, unsupported_reason
from grpokit_profiling import Profiler

GROUP = 8
name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 15
learning_rate = float(sys.argv[3]) if len(sys.argv) > 3 else 2e-5
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", None)

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
if reason := unsupported_reason(model):
    sys.exit(f"This model cannot be packed: {reason}")
sampling = SamplingConfig(max_new_tokens=12, stop_token_ids=[tokenizer.eos_token_id])
sampler, head = Sampler(model, sampling, autocast_dtype=dtype), head_of(model)
optimizer, objective, profiler = torch.optim.AdamW(model.parameters(), learning_rate), Objective(), Profiler()
prompts = tokenizer(["The year was", "It weighs about"])["input_ids"]

history = []
for step in range(steps):
    with profiler.span("rollout"):
        groups = sampler.sample(prompts, GROUP, seeds=range(step * len(prompts), (step + 1) * len(prompts)))
    completions = [[member.token_ids for member in group] for group in groups]
    rows = [ids for group in completions for ids in group]
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]
    rewards = torch.tensor([sum(map(str.isdigit, text)) / max(1, len(text)) for text in texts])
    advantages = group_advantages(rewards, GROUP).values
    # Weighing the whole step first makes its loss a plain sum over packs.
    weights = row_weights([len(ids) for ids in rows], objective)

    with profiler.span("update"), packed_attention(model):
        for packed in pack(prompts, completions, token_budget=2048):
            packed, members = packed.to(model.device), [group * GROUP + member for group, member in packed.rows]
            batch = LossBatch(packed.target_ids, packed.lengths, advantages[members], weights[members])
            with autocast(model.device, dtype):
                hidden = model.base_model(**packed.model_inputs()).last_hidden_state[0, packed.predictors]
                loss = grpo_loss(hidden, head, batch, objective, temperature=sampling.temperature).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    history.append(float(rewards.mean()))
    print(f"step {step + 1}: reward {history[-1]:.3f}")

print(profiler.summary())
