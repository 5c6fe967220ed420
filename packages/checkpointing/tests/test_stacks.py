"""Checkpointing of plain torch modules."""

import copy
import gc
import inspect
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from grpokit_checkpointing import (
    checkpointable_layers,
    disable_checkpointing,
    enable_checkpointing,
    parameters_without_gradient,
    suspend_checkpointing,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
both_modes = pytest.mark.parametrize("reentrant", [False, True])


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(0.3)
        self.calls = 0

    def forward(self, *, hidden, gate, pair, settings):
        self.calls += 1
        hidden = self.dropout(self.linear(hidden)) * gate + pair[0] * pair[1]["shift"]
        return {"hidden": (hidden * settings.scale).tanh(), "rest": (None, "label", hidden.sum())}


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.side = nn.Embedding(5, 4), nn.Parameter(torch.randn(4))
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.to(DEVICE)

    def forward(self):
        torch.manual_seed(1)
        hidden, total = self.embed(torch.arange(5, device=DEVICE)), 0
        shared = {"gate": self.side.sin(), "pair": (2, {"shift": self.side.cos()})}
        for layer in self.layers:
            output = layer(hidden=hidden, settings=SimpleNamespace(scale=0.5), **shared)
            hidden, total = output["hidden"], total + output["rest"][2]
        return total + hidden.square().sum()


def gradients(model):
    model.zero_grad()
    model().backward()
    assert parameters_without_gradient(model) == []
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def recomputed(model):
    for layer in model.layers:
        layer.calls = 0
    gradients(model)
    return [index for index, layer in enumerate(model.layers) if layer.calls == 2]


@both_modes
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("frozen", [(), ("embed", "side"), ("embed", "side", "layers.0")])
def test_keyword_arguments_nested_outputs_and_dropout(reentrant, offload, frozen):
    model = Stack()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    expected = gradients(model)
    enable_checkpointing(model, reentrant=reentrant, offload=offload)
    torch.testing.assert_close(gradients(model), expected)
    assert recomputed(model) == ([1, 2, 3] if "layers.0" in frozen else [0, 1, 2, 3])


def test_each_call_replaces_the_choice_of_layers():
    model = Stack().eval()
    assert checkpointable_layers(model) == list(model.layers)
    for options, expected in [
        ({}, [0, 1, 2, 3]),
        ({"layers": 2}, [0, 1]),
        ({"layers": 0}, []),
        ({"layers": [0, -1]}, [0, 3]),
        ({"layers": []}, []),
        ({"layers": model.layers[1:3]}, [1, 2]),
        ({"every_n_layers": 2, "use_reentrant": True, "preserve_rng_state": False}, [0, 2]),
        ({"determinism_check": "none"}, [0, 1, 2, 3]),
    ]:
        enable_checkpointing(model, **options)
        assert recomputed(model) == expected, options
    with suspend_checkpointing(model), suspend_checkpointing(model):
        assert recomputed(model) == []
    assert recomputed(model) == [0, 1, 2, 3]
    disable_checkpointing(model)
    assert recomputed(model) == []
    assert vars(model.layers[0]).keys() == vars(Layer()).keys()


def test_use_reentrant_selects_the_mode():
    model = Stack()
    enable_checkpointing(model, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"incompatible|not compatible"):
        torch.autograd.grad(model(), model.side)


def test_lists_of_lists_and_layers_without_parameters():
    first, second, third = (nn.Linear(2, 2) for _ in range(3))
    model = nn.ModuleList([nn.ModuleList([first, second]), nn.ReLU(), third, first])
    assert checkpointable_layers(model) == [first, second, third]


@both_modes
@pytest.mark.parametrize("offload", [False, True])
def test_activations_are_freed_and_offloading_frees_the_inputs_too(reentrant, offload):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))).to(DEVICE)
    storages = {}
    for name, module in {"inner": model[1][0], "input": model[0]}.items():
        module.register_forward_hook(
            lambda module, args, output, name=name: storages.update({name: StorageWeakRef(output.untyped_storage())})
        )
    enable_checkpointing(model, reentrant=reentrant, offload=offload)
    loss = model(torch.ones(3, 4, device=DEVICE)).sum()
    assert {name: storage.expired() for name, storage in storages.items()} == {"inner": True, "input": offload}
    loss.backward()
    assert parameters_without_gradient(model) == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_checkpointed_on_its_own_weights(duplicate):
    model = Stack()
    enable_checkpointing(model)
    twin = duplicate(model)
    assert recomputed(twin) == [0, 1, 2, 3]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_model_keeps_its_keys_and_signature_and_is_freed_at_once():
    model = Stack()
    enable_checkpointing(model)
    assert model.state_dict().keys() == Stack().state_dict().keys()
    assert inspect.signature(model.layers[0].forward) == inspect.signature(Layer().forward)
    layer = weakref.ref(model.layers[0])
    del model
    assert layer() is None


def test_other_wrappers_of_forward_survive():
    model, seen = Stack(), []

    def wrap(label):
        inner = model.layers[0].forward
        model.layers[0].forward = lambda **kwargs: seen.append(label) or inner(**kwargs)

    wrap("beneath")
    enable_checkpointing(model)
    disable_checkpointing(model)
    enable_checkpointing(model)
    wrap("above")
    disable_checkpointing(model)
    assert recomputed(model) == []
    assert seen == ["above", "beneath"]
    enable_checkpointing(model)
    assert recomputed(model) == [0, 1, 2, 3]


def test_a_layer_that_passes_tensors_on_through_a_dict():
    class Writer(nn.Linear):
        def forward(self, hidden, shared):
            shared[len(shared)] = super().forward(hidden)
            return hidden * 2

    def run():
        shared, hidden = {}, torch.ones(2)
        for layer in model:
            hidden = layer(hidden, shared)
        return torch.autograd.grad((shared[0] * shared[1]).sum(), list(model.parameters()))

    model = nn.ModuleList([Writer(2, 2), Writer(2, 2)])
    expected = run()
    enable_checkpointing(model)
    torch.testing.assert_close(run(), expected)
    enable_checkpointing(model, reentrant=True)
    with pytest.raises(ValueError, match="Set use_reentrant to False"):
        run()

    enable_checkpointing(model)
    shared, hidden = {}, torch.ones(2)
    model[1](model[0](hidden, shared), shared)
    stored = weakref.ref(shared[0])
    del shared
    gc.collect()
    assert stored() is None, "a pass with no backward, as after an out-of-memory error, must be freed"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": 5}, ValueError, "0 to 4"),
        ({"layers": -1}, ValueError, "0 to 4"),
        ({"layers": [4]}, ValueError, "index 4"),
        ({"layers": True}, TypeError, "layers=True"),
        ({"layers": "all"}, TypeError, "layers='all'"),
        ({"layers": [nn.Linear(1, 1)]}, ValueError, "not a callable part"),
        ({"every_n_layers": 0}, ValueError, "every_n_layers=0"),
        ({"use_reentrant": "false"}, TypeError, "use_reentrant='false'"),
        ({"reentrant": True, "use_reentrant": False}, ValueError, "contradicts"),
        ({"reentrant": True, "debug": True}, ValueError, "no option debug"),
        ({"ofload": True}, ValueError, "no option ofload.*offload"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, error, message):
    model = Stack()
    enable_checkpointing(model, layers=1)
    with pytest.raises(error, match=message):
        enable_checkpointing(model, **options)
    assert recomputed(model) == [0]


def test_a_model_without_layers():
    with pytest.raises(ValueError, match=r"layers=\[module"):
        enable_checkpointing(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="ModuleList"):
        enable_checkpointing([nn.Linear(1, 1)])


def test_the_audit_names_only_trainable_parameters_that_were_not_reached():
    model = nn.ModuleDict({"used": nn.Linear(1, 1), "unused": nn.Linear(1, 1)})
    model["unused"].bias.requires_grad_(False)
    model["used"](torch.zeros(1)).sum().backward()
    assert parameters_without_gradient(model) == ["unused.weight"]
