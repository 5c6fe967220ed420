"""A script's parser reads grpokit's config as it reads TRL's."""

from dataclasses import fields

import pytest
import trl
from transformers import HfArgumentParser

import grpokit

FLAGS = """--use_cpu --bf16 true --gradient_checkpointing --use_liger_kernel --pad_to_multiple_of 8 --no_shuffle_dataset
    --reward_weights 1 0.5 --model_init_kwargs {"dtype":"auto"} --report_to none --learning_rate 2e-6"""
YAML = """
model_name_or_path: a/b
dataset_name: c/d
use_peft: true
use_cpu: true
bf16: true
gradient_checkpointing: false
use_liger_kernel: false
learning_rate: 2e-6
pad_to_multiple_of: 8
scale_rewards: false
model_init_kwargs: {dtype: auto}
report_to: []
"""
both_parsers = pytest.mark.parametrize("parser", [HfArgumentParser, trl.TrlParser])


def assert_same_fields(ours, theirs):
    expected = {item.name: getattr(theirs, item.name) for item in fields(theirs) if item.init}
    assert {name: getattr(ours, name) for name in expected} == expected


@both_parsers
def test_every_option_of_trl_is_there_and_takes_as_many_words(parser):
    ours, theirs = (parser((library.GRPOConfig,))._option_string_actions for library in (grpokit, trl))
    assert theirs.keys() <= ours.keys()
    differing = {theirs[name].dest for name in theirs if ours[name].nargs != theirs[name].nargs}
    assert differing <= {"bf16", "activation_checkpointing"}
    assert all(ours[f"--{name}"].nargs == "?" for name in differing)


@both_parsers
def test_flags_give_the_same_values(parser):
    [ours], [theirs] = (
        parser((library.GRPOConfig,)).parse_args_into_dataclasses(FLAGS.split(), look_for_args_file=False)
        for library in (grpokit, trl)
    )
    assert_same_fields(ours, theirs)


def test_trls_parser_needs_no_arguments():
    assert trl.TrlParser((grpokit.GRPOConfig,)).parse_args_and_config([]) == (grpokit.GRPOConfig(),)


def test_yaml_beside_trls_other_dataclasses(tmp_path):
    (tmp_path / "run.yaml").write_text(YAML)

    def read(library, *flags):
        parser = trl.TrlParser((trl.ScriptArguments, library.GRPOConfig, trl.ModelConfig))
        return parser.parse_args_and_config(["--config", str(tmp_path / "run.yaml"), "--beta", "0.1", *flags])

    script, ours, model = read(grpokit)
    theirs = read(trl)[1]
    theirs.scale_rewards = {False: "none"}.get(theirs.scale_rewards, theirs.scale_rewards)
    assert_same_fields(ours, theirs)
    assert (script.dataset_name, model.use_peft, ours.beta) == ("c/d", True, 0.1)
    overridden = read(grpokit, "--no_bf16", "--gradient_checkpointing", "--checkpointed_layers", "3")[1]
    assert (overridden.bf16, overridden.activation_checkpointing, overridden.checkpointed_layers) == (False, True, 3)
