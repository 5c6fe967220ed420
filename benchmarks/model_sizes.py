"""What the floor needs to know of a model, counted on the meta device."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from benchmarks.workloads import build_model


@dataclass(frozen=True)
class Attention:
    """All the layers that have one window."""

    window: int | None  # the most keys that a query sees, its own included
    channels: int  # query heads times their width
    cached: int  # the numbers that a token stores; a layer that borrows its keys adds none


@dataclass(frozen=True)
class Tower:
    """A vision tower, whose patches all attend to each other."""

    patch_weights: int  # applied to each patch
    token_weights: int  # applied to each token that the merged patches become
    channels: int
    patch_pixels: int  # along one side
    merge: int  # patches along one side of a token

    def patches(self, pixels: tuple[int, int]) -> int:
        return self.tokens(pixels) * self.merge**2

    def tokens(self, pixels: tuple[int, int]) -> int:
        side = self.patch_pixels * self.merge
        return (pixels[0] // side) * (pixels[1] // side)


@dataclass(frozen=True)
class ModelSizes:
    """Counts of numbers, over all layers. Embedding tables are left out, since a token reads only one row."""

    dense: int  # the weights that every token uses, but for the head
    head: int
    attention: tuple[Attention, ...]
    experts: int = 0
    routed_share: float = 0.0  # of the experts, for one token
    recurrent_state: int = 0  # of one row
    tower: Tower | None = None

    @property
    def active(self) -> float:
        """The weights that one token uses, but for the head."""
        return self.dense + self.experts * self.routed_share


def sizes_of(name: str, layers: int | None = None) -> ModelSizes:
    return count(build_model(name, torch.bfloat16, "meta", layers))


def count(model: PreTrainedModel) -> ModelSizes:
    config, decoder = model.config.get_text_config(), model.get_decoder()
    experts = [weight for name, weight in _weights(decoder) if ".experts." in name]
    in_experts = sum(weight.numel() for weight in experts)
    recurrent = [layer.linear_attn for layer in decoder.layers if hasattr(layer, "linear_attn")]
    return ModelSizes(
        dense=sum(weight.numel() for _, weight in _weights(decoder)) - in_experts,
        head=model.get_output_embeddings().weight.numel(),
        attention=_attention(decoder, config),
        experts=in_experts,
        routed_share=config.num_experts_per_tok / len(experts[0]) if experts else 0.0,
        recurrent_state=sum(mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim for mixer in recurrent),
        tower=_tower(model.base_model.visual) if hasattr(model.config, "vision_config") else None,
    )


def _weights(root: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for prefix, module in root.named_modules():
        if not isinstance(module, nn.Embedding):
            yield from module.named_parameters(prefix, recurse=False)


def _attention(decoder: nn.Module, config: PreTrainedConfig) -> tuple[Attention, ...]:
    channels: Counter[int | None] = Counter()
    cached: Counter[int | None] = Counter()
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(decoder.layers)
    for layer, kind in zip(decoder.layers, kinds, strict=True):
        if kind == "linear_attention":
            continue
        window = config.sliding_window if kind == "sliding_attention" else None
        channels[window] += layer.self_attn.o_proj.in_features
        if not getattr(layer.self_attn, "is_kv_shared_layer", False):
            cached[window] += 2 * layer.self_attn.k_proj.out_features
    return tuple(Attention(window, channels[window], cached[window]) for window in channels)


def _tower(visual: nn.Module) -> Tower:
    config = visual.config
    weights = {name: weight.numel() for name, weight in _weights(visual)}
    in_mergers = sum(size for name, size in weights.items() if "merger" in name)
    return Tower(
        patch_weights=sum(weights.values()) - in_mergers,
        token_weights=in_mergers,
        channels=config.depth * config.hidden_size,
        patch_pixels=config.patch_size,
        merge=config.spatial_merge_size,
    )
