import pytest
from tiny import PROMPTS, Recorder, make_model, make_tokenizer

from grpokit import GRPOConfig, GRPOTrainer

SETTINGS = {
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 12,
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "bf16": False,
}
TRAINER_ARGUMENTS = (
    "eval_dataset",
    "callbacks",
    "peft_config",
    "optimizers",
    "quantization_config",
    "tools",
    "environment_factory",
    "reward_processing_classes",
    "rollout_func",
    "policy_loss_func",
    "advantage_func",
)


@pytest.fixture
def make_trainer(tmp_path):
    def make(model=None, reward=None, rows=None, **settings):
        arguments = {name: settings.pop(name) for name in TRAINER_ARGUMENTS if name in settings}
        return GRPOTrainer(
            make_model() if model is None else model,
            Recorder() if reward is None else reward,
            GRPOConfig(**{"output_dir": str(tmp_path / "run"), **SETTINGS, **settings}),
            [{"prompt": prompt} for prompt in PROMPTS] if rows is None else rows,
            processing_class=make_tokenizer(),
            **arguments,
        )

    return make


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model("llama").save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
