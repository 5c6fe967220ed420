"""An objective and advantages of one's own. Both run on the packed update and the fused head.

python examples/custom_objective.py [MODEL] [STEPS]
"""

import sys

from grpokit import GRPOConfig, GRPOTrainer

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 30


def leave_one_out(rewards):
    """Each completion's baseline is the mean of the others in its group."""
    return rewards - (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)


def penalised(tokens):
    """A quadratic penalty on the ratio, in place of clipping."""
    return -tokens.ratio * tokens.advantages + 2.5 * tokens.advantages.abs() * (tokens.ratio - 1) ** 2


def digits(completions, **kwargs):
    return [sum(map(str.isdigit, text)) / 10 for text in completions]


args = GRPOConfig(
    "grpokit-output/custom", max_completion_length=16, num_iterations=2, learning_rate=2e-5, max_steps=steps
)
dataset = [{"prompt": "The year was"}, {"prompt": "It weighs about"}]
trainer = GRPOTrainer(model, digits, args, dataset, policy_loss_func=penalised, advantage_func=leave_one_out)
trainer.train()
trainer.save_model()
