"""FSDP2: weights, gradients and optimizer state are sharded over the ranks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_outputs import CausalLMOutput

from grpokit.distributed.ddp import Backward, Replicas
from grpokit.distributed.ranks import Ranks
from grpokit.distributed.tensors import local, split_like, whole
from grpokit_checkpointing import checkpointable_layers

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_load_state_dict_post_hooks")
_MARK = "_is_fsdp_managed_module"  # On seeing it, `generate` makes the ranks wait for each other at every token.


class Shards(Replicas):
    sharded = True

    def __init__(
        self,
        model: Any,
        ranks: Ranks,
        reshard_after_forward: bool,
        optimizer: torch.optim.Optimizer | None,
        encoders: set[nn.Parameter],
    ) -> None:
        """Shard the model, and point `optimizer`, if there is one yet, at the shards. Text never reaches `encoders`."""
        super().__init__(model, ranks)
        if getattr(model, "is_quantized", False):
            raise ValueError("fsdp cannot shard quantized weights. Drop it: each rank then holds the quantized model.")
        if optimizer is not None and optimizer.state:
            raise ValueError("The optimizer has state for the unsharded weights. Pass a new one, or set optim instead.")
        self._classes = {module: type(module) for module in model.modules()}
        own_hooks = _hook_ids(model)
        self._encoders = [name for name, one in model.named_parameters() if one in encoders and one.requires_grad]
        unsharded = dict(model.named_parameters())
        ranks.barrier()
        with ranks.lockstep():
            mesh = init_device_mesh(model.device.type, (ranks.size,))
        # An encoder runs as often as a rank has images, so it belongs to the root, which all ranks run alike.
        layers = [layer for layer in _separable_layers(model) if encoders.isdisjoint(layer.parameters())]
        self._units = [fully_shard(layer, mesh=mesh, reshard_after_forward=reshard_after_forward) for layer in layers]
        # The fused head runs after the forward pass, and reads weights of this unit.
        self._units.append(fully_shard(model, mesh=mesh, reshard_after_forward=False))
        if hasattr(model, "set_reduce_scatter_unused_params"):  # The ranks' tokens may reach different experts.
            model.set_reduce_scatter_unused_params(True)
        self._hooks = _hook_ids(model) - own_hooks
        self._is_gathered = False
        shards = {unsharded[name]: shard for name, shard in model.named_parameters()}
        if optimizer is not None:
            for group in optimizer.param_groups:
                group["params"][:] = [shards.get(parameter, parameter) for parameter in group["params"]]
        for parameter in shards:
            parameter.data = parameter.new_empty((0,) * parameter.ndim)  # frees it, even if it is still referred to

    @contextmanager
    def gathered(self, *, write_back: bool = False) -> Iterator[None]:
        """FSDP's own `unshard` would leave its hooks on, and they shard the weights again after each token."""
        if self._is_gathered:
            yield
            return
        self._ranks.barrier()
        for unit in self._units:  # A forward pass of the user's leaves the root gathered.
            unit.reshard()
        with self._ranks.lockstep():
            copies = {shard: nn.Parameter(whole(shard), shard.requires_grad) for shard in self._model.parameters()}
        with ExitStack() as undo:
            _set(undo, vars(self), "_is_gathered", True)
            for module, plain_class in self._classes.items():
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = plain_class
                self._make_plain(undo, module, copies)
            yield
        if write_back:
            for shard, copy in copies.items():
                local(shard).copy_(local(split_like(copy.detach(), shard)))

    @contextmanager
    def training(self, passes: int, backward: Backward, with_images: bool) -> Iterator[tuple[int, Backward]]:
        dummy_passes = max(self._ranks.all_gather(passes)) - passes
        anchors = []
        vision = [name for name in self._encoders if with_images and "audio" not in name]

        def anchor(module: nn.Module, inputs: object, output: CausalLMOutput) -> None:
            # FSDP learns of a backward pass through the model's output, and the fused head's loss is not part of that.
            anchors.append(torch.zeros((), device=output["logits"].device, requires_grad=True).clone())
            for name in vision:  # Every rank must reduce the same gradients, whether or not its pass had an image.
                anchors[-1] = anchors[-1] + module.get_parameter(name).flatten()[:0].sum()
            output["loss"] = anchors[-1]

        def summed(loss: Tensor) -> None:
            backward(loss * self._ranks.size + anchors.pop())  # FSDP takes the mean over the ranks.

        with self._ranks.lockstep(), self._model.register_forward_hook(anchor, prepend=True):
            try:
                yield dummy_passes, summed
            except torch.OutOfMemoryError as error:
                error.add_note(
                    "Under FSDP one rank cannot try again. Lower token_budget, or raise checkpointed_layers."
                )
                raise
        for name in set(self._encoders).difference(vision):  # FSDP may fill in zeros, on which weight decay would act.
            self._model.get_parameter(name).grad = None

    def reduce(self, with_gradient: Sequence[Sequence[bool]]) -> None:
        """Each backward pass has reduce-scattered its gradients already."""

    def _make_plain(self, undo: ExitStack, module: nn.Module, copies: dict[nn.Parameter, nn.Parameter]) -> None:
        attributes = vars(module)
        for name in _HOOKS:
            kept = [(key, hook) for key, hook in attributes[name].items() if key not in self._hooks]
            if len(kept) < len(attributes[name]):
                _set(undo, attributes, name, type(attributes[name])(kept))
        if _MARK in attributes:
            _set(undo, attributes, _MARK, False)
        for name, shard in module._parameters.items():
            if shard is not None:
                _set(undo, module._parameters, name, copies[shard])


def _separable_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that share no weight with the rest of the model."""
    uses = _uses(model)
    return [layer for layer in checkpointable_layers(model) if _uses(layer).items() <= uses.items()]


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _hook_ids(model: nn.Module) -> set[int]:
    return {key for module in model.modules() for name in _HOOKS for key in vars(module)[name]}


def _set(undo: ExitStack, entries: dict[str, Any], name: str, value: object) -> None:
    undo.callback(entries.__setitem__, name, entries[name])
    entries[name] = value
