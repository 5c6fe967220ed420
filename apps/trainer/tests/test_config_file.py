import json

import pytest

from grpokit.cli.flags import read_flags
from grpokit.errors import UsageError


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return read_flags(["--config", str(tmp_path / "run.yaml")])

    return write_and_read


def test_an_exponent_is_a_number_wherever_a_number_belongs(read):
    job, values = read(
        "learning_rate: 1e-6\nmax_steps: 1e3\nreward_weights: [1e-1, -2E0]\nmodel_revision: 12e4567\n"
        "lr_scheduler_kwargs: {a: [1e-7, {b: .5e1}]}\ndatasets: [{path: 1e3, fraction: 1e-1}]"
    )
    assert json.loads(values.pop("lr_scheduler_kwargs")) == {"a": [1e-7, {"b": 5}]}
    assert values == {"learning_rate": 1e-6, "max_steps": 1000, "reward_weights": [0.1, -2]}
    assert type(values["max_steps"]) is int
    assert (job.model_revision, json.loads(job.datasets)) == ("12e4567", [{"path": "1e3", "fraction": 0.1}])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_on_windows(read, encoding):
    job, values = read("system_prompt: Café\r\nbeta: 0.1\r\n", encoding)
    assert (job.system_prompt, values) == ("Café", {"beta": 0.1})


def test_a_config_is_unicode_whatever_the_datas_encoding(read):
    assert read("dataset_encoding: cp1251")[0].dataset_encoding == "cp1251"
    with pytest.raises(UsageError, match=r"run.yaml, line 2: the text is not valid utf-8. Save it as UTF-8.$"):
        read("dataset_encoding: cp1252\nsystem_prompt: Café\n", "cp1252")


def test_aliases_and_merges_work(read):
    job, values = read("beta: &b 0.1\nepsilon: *b\ndatasets: [&d {path: a, split: x}, {<<: *d, path: b}]")
    assert values == {"beta": 0.1, "epsilon": 0.1}
    assert json.loads(job.datasets) == [{"path": "a", "split": "x"}, {"path": "b", "split": "x"}]


def chain(link, count):
    return "a0: &a0 {k: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {link.replace('@', f'*a{i}')}\n" for i in range(count))


MISTAKES = {
    r"line 3: 'lerning_rate' is not a setting. Did you mean learning_rate\?": "beta: 0\n\nlerning_rate: 1",
    "line 3: 'beta' is already set on line 1": "beta: 0\nseed: 1\nbeta: 1",
    "--max_steps.*invalid int value: '1e-1'": "max_steps: 1e-1",
    "not valid YAML: month must be": "run_name: 2020-13-01",
    "not valid YAML: could not determine a constructor": "beta: !!python/name:os.getcwd",
    "line 1: the nesting is over the limit of 64": "env: " + "[" * 50_000,
    "line 64: the nesting is over the limit of 64": chain("[@]", 200),
    "line 6: with its aliases written out, the config is over": chain("[@, @, @, @, @, @, @, @, @, @]", 30),
    "line 15: with its aliases written out, the config is over": chain("{<<: [@, @]}", 30),
    r"line 1: \*a names no anchor": "env: &a {x: *a}",
    "over the limit of 250,000 characters for a config": "#" * 250_001,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(read, message):
    with pytest.raises(UsageError, match=f"run.yaml.*{message}"):
        read(MISTAKES[message])
