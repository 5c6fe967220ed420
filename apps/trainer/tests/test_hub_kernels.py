"""transformers' Hub kernels need the network and would displace the fused layers, so they load only on request."""

import pytest
from transformers import AutoModelForCausalLM, PreTrainedModel


@pytest.mark.parametrize(("options", "expected"), [({}, False), ({"use_kernels": True}, True)])
def test_a_model_given_by_name(make_trainer, model_folder, monkeypatch, options, expected):
    requests = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *rest, **more: requests.append(use))
    make_trainer(model_folder, model_init_kwargs=options)
    assert requests == [expected]


def test_a_model_that_was_loaded_with_them(make_trainer, model_folder, monkeypatch):
    kernels = pytest.importorskip("kernels")
    if not hasattr(PreTrainedModel, "reset_kernels"):
        pytest.skip("this transformers loads none by default")
    model = AutoModelForCausalLM.from_pretrained(model_folder).eval()
    assert model.use_kernels

    def offline(repository):
        raise ConnectionError("A kernel was fetched.")

    monkeypatch.setattr(kernels.LayerRepository, "load", offline)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_device_type", lambda device: "cuda")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device=None: (9, 0))
    make_trainer(model, use_cpu=True).train()
    assert not model.use_kernels
