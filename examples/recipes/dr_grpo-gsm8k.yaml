# Dr. GRPO on GSM8K (Cobbe et al., 2021). It wants a GPU.
#
#   grpokit train --config examples/recipes/dr_grpo-gsm8k.yaml
#
# The settings are those of Understanding R1-Zero-Like Training (Liu et al., 2025, arXiv:2503.20783), table 6. Departures:
# - The paper trains base models on MATH, with prompt templates of its own.
# - The table has no batch sizes. They follow the authors' script for Qwen2.5-Math-1.5B: 128 prompts a rollout, and
#   a training batch of 128, read here as completions.
# - The number of steps is ours.

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
answer_column: answer
system_prompt: Work the problem out, then give the result as \boxed{number}.
reward_funcs: [answer_reward]

loss_type: dr_grpo
scale_rewards: none
beta: 0.0
epsilon: 0.2
num_generations: 8
per_device_train_batch_size: 128
steps_per_generation: 8
max_completion_length: 3000
temperature: 1.0
learning_rate: 1.0e-6
lr_scheduler_type: constant
adam_beta2: 0.95
weight_decay: 0.0
max_grad_norm: 1.0
max_steps: 800
