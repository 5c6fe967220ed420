import dataclasses
import pickle

import pytest
from transformers import GenerationConfig
from transformers.generation.configuration_utils import ALL_CACHE_IMPLEMENTATIONS

from grpokit_generation import SamplingConfig


def test_it_is_frozen_hashable_and_picklable():
    kwargs = {"suppress_tokens": [3]}
    config = SamplingConfig(max_new_tokens=4, stop_token_ids=[5, 2, 5], generation_kwargs=kwargs)
    kwargs["suppress_tokens"].append(4)
    assert config.stop_token_ids == (2, 5)
    assert config.generation_kwargs == {"suppress_tokens": [3]}
    assert {config} == {pickle.loads(pickle.dumps(config))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.temperature = 2.0


def test_conversion_holds_every_setting():
    settings = {"max_new_tokens": 4, "temperature": 0.5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}
    config = SamplingConfig(**settings, stop_token_ids=(1, 2), generation_kwargs={"typical_p": 0.8})
    expected = {**settings, "top_k": 0, "do_sample": True, "eos_token_id": [1, 2], "typical_p": 0.8, "use_cache": True}
    converted = config.to_generation_config()
    assert {name: getattr(converted, name) for name in expected} == expected


def test_kwargs_that_name_a_field_move_into_it():
    kwargs = {"temperature": 0.3, "top_k": 4, "eos_token_id": 7, "max_new_tokens": 4, "cache_implementation": "static"}
    config = SamplingConfig(max_new_tokens=4, generation_kwargs={**kwargs, "do_sample": True, "pad_token_id": 0})
    assert config == SamplingConfig(
        max_new_tokens=4, temperature=0.3, top_k=4, stop_token_ids=[7], cache_implementation="static"
    )
    assert dataclasses.replace(config, temperature=0.6).temperature == 0.6


@pytest.mark.parametrize("name", [*ALL_CACHE_IMPLEMENTATIONS, "paged"])
def test_every_cache_of_transformers_is_accepted(name):
    converted = SamplingConfig(max_new_tokens=1, cache_implementation=name).to_generation_config()
    assert converted.cache_implementation == GenerationConfig(cache_implementation=name).cache_implementation


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be at least 1, got 0"),
        ({"max_new_tokens": 2.5}, TypeError, "max_new_tokens must be an integer"),
        ({"temperature": 0}, ValueError, "temperature.*top_k=1"),
        ({"temperature": float("nan")}, ValueError, "temperature"),
        ({"temperature": "0.7"}, TypeError, "temperature must be a number"),
        ({"top_k": -1}, ValueError, "top_k.*0 turns it off"),
        ({"top_p": 0}, ValueError, "top_p"),
        ({"min_p": 1.5}, ValueError, "min_p"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"stop_token_ids": [1, None]}, TypeError, "stop_token_ids"),
        ({"stop_token_ids": "</s>"}, TypeError, "stop_token_ids"),
        ({"cache_implementation": "statc"}, ValueError, "'statc'.*static.*dynamic"),
        ({"generation_kwargs": "top_k=1"}, TypeError, "must be a dict"),
        ({"generation_kwargs": {"temprature": 0.3}}, ValueError, "Did you mean 'temperature'"),
        ({"generation_kwargs": {"temperature": -1}}, ValueError, "temperature must be positive"),
        ({"generation_kwargs": {"temperature": 0.3}, "temperature": 0.7}, ValueError, "0.7 conflicts.*0.3"),
        ({"generation_kwargs": {"max_new_tokens": 9}}, ValueError, "max_new_tokens=4 conflicts"),
        ({"generation_kwargs": {"eos_token_id": 1}, "stop_token_ids": [2]}, ValueError, "conflicts"),
        ({"generation_kwargs": {"num_beams": 2}}, ValueError, "independent"),
        ({"generation_kwargs": {"num_return_sequences": 2}}, ValueError, "num_generations"),
        ({"generation_kwargs": {"do_sample": False}}, ValueError, "top_k=1"),
        ({"generation_kwargs": {"output_logits": True}}, ValueError, "output_logits"),
    ],
)
def test_bad_settings_name_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        SamplingConfig(**{"max_new_tokens": 4, **options})
