# GRPO on reasoning-gym's chain_sum. It wants a GPU.
#
#   uv run examples/recipes/gym_rows.py
#   grpokit train --config examples/recipes/grpo-chain_sum.yaml
#
# The settings are those of DeepSeekMath (Shao et al., 2024, arXiv:2402.03300), section 4.2. Departures:
# - The paper trains DeepSeekMath-Instruct 7B on about 144,000 problems, and a learned reward model scores them.
# - Its "training batch size" of 1,024 has no unit. Here it counts completions, so a step has 16 prompts.
# - That section gives no schedule, temperature or number of steps, so those are ours.

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: chain_sum-train.jsonl
prompt_column: question
answer_column: answer
system_prompt: Work the problem out, then give the result as \boxed{number}.
reward_funcs: [answer_reward]

loss_type: grpo
scale_rewards: group
beta: 0.04
use_bias_correction_kl: false  # The paper's KL estimate has no importance ratio.
num_generations: 64
per_device_train_batch_size: 1024
steps_per_generation: 1
max_completion_length: 1024
temperature: 1.0
learning_rate: 1.0e-6
lr_scheduler_type: constant
max_steps: 400
