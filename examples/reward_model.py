"""Train against a reward model: here a relevance ranker, with a KL penalty that keeps the text natural.

python examples/reward_model.py [MODEL] [STEPS] [REWARD_MODEL]
"""

import sys

from grpokit import GRPOConfig, GRPOTrainer

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 30
reward_model = sys.argv[3] if len(sys.argv) > 3 else "cross-encoder/ms-marco-MiniLM-L6-v2"
topics = ["Why is the sky blue?", "How do bees make honey?", "What causes tides?", "Why do leaves turn red?"]
dataset = [{"prompt": f"Question: {topic}\nAnswer:"} for topic in topics]

args = GRPOConfig(
    "grpokit-output/reward-model", max_completion_length=24, beta=0.04, learning_rate=1e-5, max_steps=steps
)
trainer = GRPOTrainer(model, reward_model, args, dataset)
trainer.train()
trainer.save_model()
