"""Teach a chat model to answer in about 20 characters, with LoRA. With `from trl import` it is a TRL script.

python examples/short_answers.py [MODEL] [STEPS]
"""

import sys

from datasets import Dataset
from peft import LoraConfig

from grpokit import GRPOConfig, GRPOTrainer

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 30
things = ["the sky", "grass", "snow", "coal", "a lemon", "a cherry", "the sea", "a carrot"]
dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": f"Describe {thing}."}]} for thing in things])


def brevity(completions, **kwargs):
    return [-abs(20 - len(completion[0]["content"])) for completion in completions]


args = GRPOConfig("grpokit-output/short-answers", max_completion_length=24, learning_rate=3e-4, max_steps=steps)
trainer = GRPOTrainer(model, brevity, args, dataset, peft_config=LoraConfig(task_type="CAUSAL_LM"))
trainer.train()
trainer.save_model()
