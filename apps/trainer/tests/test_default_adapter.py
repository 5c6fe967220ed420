"""A `LoraConfig` with no targets, as `--use_peft` alone makes it, on every known family."""

import pytest
import torch
from peft import LoraConfig

from grpokit.model.adapters import add_adapter
from grpokit_models import FAMILIES, WRAPPERS, tiny_model


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", [*FAMILIES, *WRAPPERS])
def test_every_layer_is_adapted_and_text_trains_every_adapter(name):
    model = add_adapter(tiny_model(name), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model(input_ids=torch.arange(5, 12)[None], use_cache=False).logits.square().sum().backward()
    trained = {path: weight for path, weight in model.named_parameters() if weight.requires_grad}
    assert [path for path, weight in trained.items() if weight.grad is None] == []
    for layer in range(model.config.get_text_config().num_hidden_layers):
        assert any(f".{layer}." in path for path in trained)
