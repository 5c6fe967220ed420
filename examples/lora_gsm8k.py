"""LoRA on GSM8K's word problems (Cobbe et al., 2021). It wants a GPU.

python examples/lora_gsm8k.py [MODEL] [STEPS] [FILE.jsonl]
"""

import sys

from datasets import load_dataset
from peft import LoraConfig

from grpokit import GRPOConfig, GRPOTrainer
from grpokit.rewards import answer_reward

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 200
splits = load_dataset("json", data_files=sys.argv[3]) if len(sys.argv) > 3 else load_dataset("openai/gsm8k", "main")
dataset = splits["train"].map(
    lambda row: {"prompt": [{"role": "user", "content": row["question"]}], "solution": row["answer"]}
)

args = GRPOConfig(
    "grpokit-output/gsm8k",
    per_device_train_batch_size=64,
    max_completion_length=256,
    mask_truncated_completions=True,
    learning_rate=2e-5,
    max_steps=steps,
)
lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
trainer = GRPOTrainer(model, answer_reward, args, dataset, peft_config=lora)
trainer.train()
trainer.save_model()
