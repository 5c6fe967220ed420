"""One step on every causal language model that transformers can build tiny, against unbatched float64."""

import copy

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


def stock_model(model_type):
    """It and its float64 twin, if transformers itself can run, differentiate and sample them, and they are causal."""
    model = shrunk(model_type)
    exact = copy.deepcopy(model).double()
    ids = torch.arange(5, 21)[None]
    logits = exact(input_ids=ids, use_cache=False).logits
    logits.sum().backward()
    torch.testing.assert_close(
        model(input_ids=ids[:, :9], use_cache=False).logits.double(), logits[:, :9], atol=1e-3, rtol=0
    )
    model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=3, max_new_tokens=3)
    return model, exact


@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_one_step_is_exact(make_trainer, model_type):
    try:
        model, exact = stock_model(model_type)
    except Exception as error:
        if model_type in IN_WIDE_USE:
            raise
        pytest.skip(f"no tiny causal model: {error!r:.100}")
    start, reward = copy.deepcopy(exact), Recorder()
    trainer = make_trainer(model, reward, use_cpu=True, router_aux_loss_coef=0.0, max_completion_length=8)
    trainer.train()
    sgd_step(exact, reward.rows(0), trainer.args)
    assert update_error(model, exact, start) < 1e-3
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-3
