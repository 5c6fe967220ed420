# GSPO on GSM8K (Cobbe et al., 2021). It wants a GPU.
#
#   grpokit train --config examples/recipes/gspo-gsm8k.yaml
#
# The objective, its clipping range and the four updates a rollout are those of Group Sequence Policy Optimization
# (Zheng et al., 2025, arXiv:2507.18071), sections 4.1 and 5.1. Departures:
# - The paper trains a fine-tuned Qwen3-30B-A3B-Base, a mixture of experts.
# - Those sections give no group size, batch size, length, learning rate or KL weight, so all the rest is ours.

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
answer_column: answer
system_prompt: Work the problem out, then give the result as \boxed{number}.
reward_funcs: [answer_reward]

loss_type: grpo
importance_sampling_level: sequence
scale_rewards: group
beta: 0.0
epsilon: 3.0e-4
epsilon_high: 4.0e-4
num_generations: 8
per_device_train_batch_size: 256
steps_per_generation: 4
max_completion_length: 1024
temperature: 1.0
learning_rate: 1.0e-6
lr_scheduler_type: constant
max_steps: 400
