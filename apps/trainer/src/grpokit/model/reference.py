"""The reference policy of the KL penalty."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from grpokit.distributed.tensors import is_sharded, local, split_like, whole
from grpokit_checkpointing import disable_checkpointing, suspend_checkpointing

FILE_NAME = "grpokit_reference.safetensors"
_CHECKED = 65536  # entries of each weight


def checksum_of(weights: Iterable[torch.Tensor]) -> int:
    """A sum of integers, which is the same on every device."""
    return sum(int(whole(weight).flatten()[:_CHECKED].contiguous().view(torch.uint8).sum()) for weight in weights)


class Reference:
    """The trainable weights as they were at the start, swapped into the model for the reference pass.

    Frozen weights are not copied, so under LoRA this costs only the adapter, whatever its initial values. The pass
    runs the same layers on the same batch as the policy's, so the KL starts at zero.
    """

    def __init__(self, model: nn.Module, sync_steps: int | None, policy_share: float) -> None:
        """Every `sync_steps` steps, if that is given, the reference moves toward the policy by `policy_share`."""
        self._sync_steps, self._policy_share = sync_steps, policy_share
        self._names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._weights = [parameter.detach().clone() for parameter in self._parameters]
        # A fresh LoRA's random half has no effect, and may differ by run.
        self._checksums = {
            name: checksum_of([parameter])
            for name, parameter in zip(self._names, self._parameters, strict=True)
            if "lora_A" not in name and "lora_embedding_B" not in name
        }

    def checksum(self, names: Collection[str]) -> int:
        """Of these initial weights."""
        return sum(checksum for name, checksum in self._checksums.items() if name in names)

    def as_model(self, model: nn.Module) -> nn.Module:
        """A frozen twin of the model. It shares the reference's memory, and so follows each sync."""
        shared: dict[int, object] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        for parameter, weight in zip(self._parameters, self._weights, strict=True):
            shared[id(parameter)] = nn.Parameter(weight, requires_grad=False)
        with suspend_checkpointing(model):
            twin = copy.deepcopy(model, shared)
        disable_checkpointing(twin)
        return twin.eval()

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as undo:
            for parameter, weight in zip(self._parameters, self._weights, strict=True):
                if is_sharded(parameter):  # FSDP holds views of each shard's memory, so the values must move.
                    undo.callback(local(parameter).copy_, local(parameter).clone())
                    local(parameter).copy_(local(weight))
                else:
                    undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = weight
            yield

    def after_step(self, step: int) -> None:
        if self._sync_steps and step % self._sync_steps == 0:
            for parameter, weight in zip(self._parameters, self._weights, strict=True):
                weight.lerp_(parameter.detach(), self._policy_share)

    def save(self, folder: Path, step: int, writes: bool) -> None:
        """Every rank takes part, and one `writes`."""
        if self._sync_steps and step >= self._sync_steps:
            weights = zip(self._names, map(whole, self._weights), strict=True)
            if kept := {name: weight.cpu().contiguous() for name, weight in weights if writes}:
                save_file(kept, folder / FILE_NAME)

    def load(self, folder: Path, step: int, stored_names: Mapping[str, str]) -> None:
        """`stored_names` gives the name in the checkpoint of each weight that its run had."""
        path = folder / FILE_NAME
        if not path.exists() and not (self._sync_steps and step >= self._sync_steps):
            return
        if not self._sync_steps:
            raise ValueError(f"{folder} was trained with sync_ref_model. Set it again to resume.")
        try:
            with safe_open(path, "pt") as saved:
                for name, weight in zip(self._names, self._weights, strict=True):
                    if name in stored_names:
                        weight.copy_(split_like(saved.get_tensor(stored_names[name]), weight))
        except (OSError, SafetensorError) as error:
            raise ValueError(
                f"sync_ref_model needs {path}, which is missing or damaged ({error}). "
                "Resume from another checkpoint, or with the first run's settings."
            ) from error
