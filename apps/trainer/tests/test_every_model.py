"""One step on every causal language model that transformers can build tiny, against unbatched float64."""

import random

import pytest
import torch
from shrinking import shrunk
from tiny import Recorder, sgd_step, update_error
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

pytestmark = pytest.mark.slow

# These must not be among the skipped.
IN_WIDE_USE = """
    llama mistral mixtral qwen2 qwen3 qwen3_moe qwen3_5_text qwen3_next gemma2 gemma3_text gemma4_text gpt_oss phi3
    olmo3 olmoe deepseek_v3 glm4 granite lfm2 smollm3 cohere2 gpt2""".split()  # noqa: SIM905


IDS = torch.arange(5, 21)[None]


def stock_model(model_type):
    """Raises unless it is causal, and transformers itself can run and differentiate it in float64."""
    exact = shrunk(model_type).double()
    logits = exact(input_ids=IDS, use_cache=False).logits.double()
    logits.sum().backward()
    model = shrunk(model_type)
    for length in (4, 9):  # within the sliding window, and beyond it
        start = model(input_ids=IDS[:, :length], use_cache=False).logits.double()
        torch.testing.assert_close(start, logits[:, :length], atol=1e-3, rtol=0)
    return shrunk(model_type)


def generates_as_it_scores(model):
    """transformers' own `generate` does not for RoBERTa and Moshi. A run warns of that gap."""
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(IDS, attention_mask=torch.ones_like(IDS), **options)
    scored = model(input_ids=output.sequences[:, :-1], use_cache=False).logits[:, -1]
    return torch.allclose(output.logits[-1], scored, atol=1e-3)


@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_one_step_is_exact(make_trainer, model_type):
    try:
        model = stock_model(model_type)
        is_consistent = generates_as_it_scores(model)
    except Exception as error:
        if model_type in IN_WIDE_USE:
            raise
        pytest.skip(f"{model_type} is no tiny causal model: {error!r:.100}")
    start, exact = shrunk(model_type).double(), shrunk(model_type).double()
    reward = Recorder(lambda _, ids: random.Random(len(ids) + sum(ids)).random())
    trainer = make_trainer(model, reward, use_cpu=True, router_aux_loss_coef=0.0, max_completion_length=8)
    trainer.processing_class.bos_token = "<turn>"  # Some configs must have one.
    trainer.train()
    sgd_step(exact, reward.rows(0), trainer.args)
    assert update_error(model, exact, start) < 1e-3
    if is_consistent or model_type in IN_WIDE_USE:
        assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-3
