import pytest
from tiny import PROMPTS, SETTINGS, TRAINER_ARGUMENTS, Recorder, make_model, make_tokenizer

from grpokit import GRPOConfig, GRPOTrainer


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


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """A failed save puts a spare copy of the model there."""
    monkeypatch.setattr("grpokit.checkpoint.output.SPARE_FOLDER", tmp_path_factory.getbasetemp() / "cache")
