"""The settings of `trl grpo`, read by both commands."""

import json
from dataclasses import MISSING, fields

import pytest
import trl
import yaml
from trl.scripts.grpo import make_parser

from grpokit import GRPOConfig
from grpokit.cli.adapters import lora_config, quantization_config
from grpokit.cli.flags import read_flags
from grpokit.data.files.mixture import load_mixture


def read_both(tmp_path, settings):
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump({**settings, "output_dir": str(tmp_path), "use_cpu": True, "bf16": False}))
    return read_flags(["--config", str(path)]), make_parser().parse_args_and_config(["--config", str(path)])


def test_a_file_that_spells_out_every_default_is_read_alike(tmp_path):
    every = [item for kind in make_parser().dataclass_types for item in fields(kind) if item.init]
    defaults = {item.name: item.default_factory() if item.default is MISSING else item.default for item in every}
    settings = json.loads(json.dumps(defaults)) | {"model_name_or_path": "a/b"}
    del settings["debug"]  # transformers' parser rejects its own empty default, in TRL too.
    (job, values), (script, args, model, _) = read_both(tmp_path, settings)
    assert len(settings) > 200
    assert not list(job.idle_settings())
    theirs = vars(script) | vars(model)
    assert {name: getattr(job, name) for name in theirs} == theirs
    ours = GRPOConfig(**values)
    differing = [item.name for item in fields(args) if getattr(ours, item.name) != getattr(args, item.name)]
    assert differing == ["pad_to_multiple_of"]  # TRL resolves its "auto" by device, and packed batches have no padding.


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True, "lora_target_modules": "all-linear", "lora_r": 4, "use_rslora": True},
        {"load_in_4bit": True, "lora_target_modules": "q_proj", "lora_modules_to_save": ["lm_head"]},
        {"load_in_4bit": True, "dtype": "bfloat16", "bnb_4bit_quant_storage": "bfloat16", "use_bnb_nested_quant": True},
    ],
)
def test_lora_and_quantization(tmp_path, settings):
    (job, values), (_, _, model, _) = read_both(tmp_path, {"use_peft": True, **settings})
    assert lora_config(job) == trl.get_peft_config(model)
    assert quantization_config(job, GRPOConfig(**values)).to_dict() == trl.get_quantization_config(model).to_dict()


@pytest.mark.parametrize(("fractions", "streaming"), [((None, None), False), ((0.7, 0.2), False), ((None, None), True)])
def test_a_mixture_has_the_same_rows(tmp_path, monkeypatch, fractions, streaming):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for name, count in {"a/test": 23, "b/one": 9, "b/two": 5}.items():
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps({"prompt": f"{name}{i}", "level": i}) + "\n" for i in range(count)))
    entries = [
        {"path": str(tmp_path / "a"), "split": "test", "columns": ["prompt"], "fraction": fractions[0]},
        {"path": str(tmp_path / "b"), "data_files": ["one.jsonl"], "fraction": fractions[1]},
    ]
    (job, _), (*_, mixture) = read_both(tmp_path, {"datasets": entries, "streaming": streaming})
    [rows] = load_mixture(job, ["train"], 0)
    assert len(list(rows)) == (30 if fractions[0] else 32)
    assert list(rows) == list(trl.get_dataset(mixture)["train"])
