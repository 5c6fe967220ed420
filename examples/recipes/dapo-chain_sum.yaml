# DAPO on reasoning-gym's chain_sum. It wants a GPU.
#
#   uv run examples/recipes/gym_rows.py
#   grpokit train --config examples/recipes/dapo-chain_sum.yaml
#
# The settings are those of DAPO (Yu et al., 2025, arXiv:2503.14476), section 4.1. Departures:
# - The paper trains the base model Qwen2.5-32B on DAPO-Math-17K.
# - Lengths are a sixteenth of its own: the penalty grows from 1,024 to 1,280 tokens, not from 16,384 to 20,480.
# - It drops a group whose answers are all right or all wrong. Here a group is dropped when its total rewards are
#   equal, so one that differs only in the length penalty stays.
# - Its ablation also masks truncated completions. verl's notes on the recipe say that the best run did not, and
#   masking would hide the largest length penalties, so it is off. mask_truncated_completions turns it on.
# - The temperature of training and the number of steps are ours.

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: chain_sum-train.jsonl
prompt_column: question
answer_column: answer
system_prompt: Work the problem out, then give the result as \boxed{number}.
reward_funcs: [answer_reward, get_soft_overlong_punishment]
reward_weights: [2.0, 1.0]  # 2 or 0 for an answer gives the same advantages as the paper's 1 or -1.

loss_type: dapo
scale_rewards: group
dynamic_sampling: true
beta: 0.0
epsilon: 0.2
epsilon_high: 0.28
num_generations: 16
per_device_train_batch_size: 512
steps_per_generation: 16  # 512 prompts a rollout
max_completion_length: 1280
temperature: 1.0
learning_rate: 1.0e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 320  # 20 rollouts
max_steps: 960
