"""How much memory a training step of this model takes, as a function of its plan. All sizes are in bytes."""

import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from grpokit.config import GRPOConfig
from grpokit.model.forward import completion_hidden, completion_logits
from grpokit.model.multimodal import layers_of
from grpokit.model.padding import pad
from grpokit.model.places import Model
from grpokit.model.policy import Policy
from grpokit.records import Padded
from grpokit_checkpointing import autocast
from grpokit_models import DELTA_CHUNK, DeltaRule, Recurrent, describe, reason_against_triton, unwrap, weight_count
from grpokit_packing import Pack, pack

# While one layer runs backward it holds its activations, recomputed if need be, and about as much again in gradients.
_WORKING_LAYERS = 2
# Beside the state that it saves, a working layer holds the last state and the gradients of both.
_STATE_COPIES = 2
_HEAD_CHUNK = 4096  # tokens whose logits the fused head holds at once
_HEAD_LOGITS = 2048 * 160_000  # the most logits in such a chunk; twice as many in a wide model
# Tokens times a layer's weights that keep one of a GPU's SMs busy for as long as the host takes to launch the layer.
_BUSY_WORK = 3e9
_FEW_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class Footprint:
    layers: int
    gradients: int
    activations_per_token: float  # of all layers, when none is checkpointed
    weight_casts: int  # low-precision copies that autocast saves for the backward pass, of all layers
    layer_input_per_token: int  # all that a checkpointed layer keeps
    head_per_token: int
    head_fixed: int  # while the head runs
    head_left: int  # what it leaves during the layers' backward pass
    efficient_tokens: int = _FEW_TOKENS  # A smaller pass waits for the host, which costs more than checkpointing.
    # A recurrent layer holds a state for each prompt and completion, which takes as much as this many tokens.
    tokens_per_sequence: int = 0
    sequences: tuple[int, ...] = ()  # the lengths of those in the step, ascending

    def per_token(self, checkpointed: int) -> float:
        return max(per_token for _, per_token in self._peaks(checkpointed))

    def least_per_token(self) -> float:
        """What a token takes for certain, even if the layers' inputs are offloaded to the host."""
        return self.activations_per_token / self.layers

    def tokens_within(self, room: float, checkpointed: int) -> int:
        """The largest token budget at which any pass fits, even one of all the shortest sequences."""
        tokens = min(int((room - fixed) // per_token) for fixed, per_token in self._peaks(checkpointed))
        filled = 0
        for length in self.sequences:
            filled += length
            if filled + self.tokens_per_sequence > tokens:
                return min(tokens, filled - 1)
            tokens -= self.tokens_per_sequence
        return tokens

    def _peaks(self, checkpointed: int) -> list[tuple[float, float]]:
        """The fixed and the per-token bytes at the head, and in the last layer's backward pass."""
        moments = (0, self.head_fixed, self.head_per_token), (_WORKING_LAYERS, self.head_left, 0)
        peaks = []
        for working, head_fixed, head_per_token in moments:
            held = (self.layers - checkpointed + working) / self.layers
            per_token = self.activations_per_token * held + checkpointed * self.layer_input_per_token + head_per_token
            peaks.append((self.gradients + head_fixed + self.weight_casts * held, per_token))
        return peaks


def measure_footprint(policy: Policy, shards: int) -> Footprint:
    """Count what a few short forward passes save for backward. Checkpointing must be off."""
    model = policy.model
    mixers = [layer.mixer for layer in describe(unwrap(model).config).layers]
    chunked = any(isinstance(mixer, DeltaRule) for mixer in mixers)
    half = DELTA_CHUNK if chunked else 8  # The delta rule's memory grows by whole chunks.
    short, long = (_saved_bytes(policy, length, [length]) for length in (half, 2 * half))
    per_token = max((long - short) / (2 * half), 1)
    tokens_per_sequence = DELTA_CHUNK if chunked else 0  # transformers pads each row to whole chunks.
    if policy.packed and any(isinstance(mixer, Recurrent) for mixer in mixers):
        per_sequence = _saved_bytes(policy, half, [half, 2]) - short
        tokens_per_sequence = math.ceil(_STATE_COPIES * per_sequence / per_token)
    embedding = model.get_input_embeddings().weight
    head_per_token, head_fixed = _head_bytes(policy, embedding)
    return Footprint(
        layers=max(1, len(layers_of(model)[0])),
        gradients=_gradient_bytes(model, shards),
        activations_per_token=per_token,
        weight_casts=max(0, int(short - 2 * half * per_token)),
        layer_input_per_token=embedding.shape[1] * embedding.element_size(),
        head_per_token=head_per_token,
        head_fixed=head_fixed,
        head_left=embedding.nbytes if embedding.requires_grad else 0,
        efficient_tokens=_efficient_tokens(model),
        tokens_per_sequence=tokens_per_sequence,
    )


def lasting_bytes(model: Model, args: GRPOConfig, shards: int | None, device: torch.device) -> int:
    """The weights, the sampler's 16-bit copies, the reference, and as much of the optimizer's state as is certain."""
    moments = 2 if args.optim in ("adamw_torch", "adamw_torch_fused") else 0
    one_pass = args.optim == "adamw_torch_fused" and shards is None and reason_against_triton(device) is None
    total = 0
    for parameter in model.parameters():
        total += parameter.nbytes
        if scales := getattr(parameter, "quant_state", None):
            total += scales.absmax.nbytes
        if not parameter.requires_grad:
            continue
        if args.master_weights and parameter.element_size() == 2:
            master = 2 if one_pass and parameter.dtype == torch.bfloat16 else 4
            total += (4 * moments + master) * parameter.numel()
        else:
            total += moments * parameter.nbytes
        if args.beta:
            total += parameter.nbytes
    total //= shards or 1
    if args.bf16 or args.fp16:
        linears = [module.weight for module in model.modules() if type(module) is torch.nn.Linear]
        total += sum(2 * weight.numel() for weight in linears if weight.element_size() == 4)
    return total


def transient_bytes(model: Model, shards: int | None) -> int:
    """The gradients, or with FSDP the whole model that a rollout all-gathers, if that is more."""
    gradients = _gradient_bytes(model, shards or 1)
    return gradients if shards is None else max(gradients, sum(parameter.nbytes for parameter in model.parameters()))


def _head_bytes(policy: Policy, embedding: Tensor) -> tuple[int, int]:
    """What the head takes per token, and what it takes whatever the tokens."""
    vocabulary, width = embedding.shape
    itemsize = 4 if policy.fp32_head else (policy.autocast_dtype or embedding.dtype).itemsize
    if policy.head is None or policy.backend == "liger":
        return vocabulary * (itemsize + 8), vocabulary * width * itemsize
    weight = policy.head.weight
    most_logits = 2 * _HEAD_LOGITS if width > 2048 else _HEAD_LOGITS
    fixed = min(_HEAD_CHUNK * vocabulary, most_logits) * itemsize
    if weight.requires_grad:  # An fp32 accumulator, beside first the logits and then the gradient that is handed over.
        fixed = 4 * weight.numel() + max(fixed, weight.nbytes)
    if weight.element_size() != itemsize:  # a cast of the weight
        fixed += weight.numel() * itemsize
    return 8 * width, fixed


def _efficient_tokens(model: Model) -> int:
    if model.device.type != "cuda":
        return _FEW_TOKENS
    layers = layers_of(model)[0] or [model]
    weights = sum(weight_count(parameter) for layer in layers for parameter in layer.parameters()) / len(layers)
    sms = torch.cuda.get_device_properties(model.device).multi_processor_count
    return max(_FEW_TOKENS, int(_BUSY_WORK * sms / weights))


def _gradient_bytes(model: torch.nn.Module, shards: int) -> int:
    """With FSDP, add what a pass all-gathers and its gradients: two layers, and all weights outside the layers."""
    gradients = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    if shards == 1:
        return gradients
    layers = [sum(parameter.nbytes for parameter in layer.parameters()) for layer in layers_of(model)[0]]
    outside = sum(parameter.nbytes for parameter in model.parameters()) - sum(layers)
    return gradients // shards + 2 * (outside + _WORKING_LAYERS * max(layers, default=0))


def _saved_bytes(policy: Policy, prompt_length: int, lengths: list[int]) -> int:
    model = policy.model
    prompt, completions = (0,) * prompt_length, [(0,) * length for length in lengths]
    inputs: Pack | Padded
    if policy.packed:
        inputs = pack([prompt], [completions])[0].to(model.device)
    else:
        inputs = pad([prompt] * len(completions), completions).to(model.device)
    seen = weakref.WeakSet(tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        if storage not in seen:
            seen.add(storage)
            total += storage.nbytes()

    # The hook keeps nothing, so the probe itself needs no more memory than inference does.
    counting = torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0))
    with torch.enable_grad(), policy.active(), autocast(model.device, policy.autocast_dtype), counting:
        if policy.head is None:
            completion_logits(model, inputs)
        else:
            completion_hidden(model, inputs)
    return total
