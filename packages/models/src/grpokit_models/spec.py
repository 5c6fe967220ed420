"""The description of a model. A fast path looks at the kind of each part, and never at the model's family.

A new kind of mixer or MLP is one more class in `Mixer` or `MLP`.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Attention:
    """Softmax attention through transformers' attention interface. Nothing else in its layer mixes tokens."""

    kv_heads: int
    head_dim: int
    window: int | None  # A query sees this many keys, its own included.
    softcap: float | None
    sinks: bool = False  # Whether each head's softmax has one more score, which is learned and has no value.
    keys_from: int | None = None  # The earlier layer whose keys and values it reads, if it has none of its own.


@dataclass(frozen=True, slots=True)
class ShortConv:
    """A causal convolution of each channel over `width` tokens, its own included."""

    channels: int
    width: int


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """The gated delta rule, after a short convolution of its queries, keys and values."""

    conv: ShortConv
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True, slots=True)
class UnknownMixer:
    """It may mix tokens in any way, so the model must see each row alone and whole."""

    layer_type: str | None  # such as "linear_attention", if the config names one other than attention


@dataclass(frozen=True, slots=True)
class GatedMLP:
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    activation: str


@dataclass(frozen=True, slots=True)
class Experts:
    """A router sends each token to some of `count` MLPs."""

    count: int


@dataclass(frozen=True, slots=True)
class OtherMLP:
    """It acts on each token alone, and always runs as its own module."""


Recurrent = ShortConv | DeltaRule  # A state of fixed size carries all that a token sees of those before it.
Mixer = Attention | Recurrent | UnknownMixer
MLP = GatedMLP | Experts | OtherMLP


@dataclass(frozen=True, slots=True)
class Block:
    """How a layer's norms, rotary embedding and residual stream join its mixer and its MLP. The defaults are Llama's.

    That is `x + mixer(norm(x))`, then `x + mlp(norm(x))`, with RMS norms. Queries, keys and values have a projection
    each. Queries and keys may have an RMS norm, and RoPE turns the halves of each head's first channels.
    """

    norm_offset: float = 0.0  # A norm multiplies by this plus its weight.
    output_norms: bool = False  # Whether the mixer's and the MLP's results have norms too.
    gated_attention: bool = False  # Whether the queries' projection also gives a gate for each head's output.
    half_tables: bool = False  # Whether the rotary tables hold each angle once, and not for both halves.
    renamed: tuple[tuple[str, str], ...] = ()  # Llama's name of a module, and this family's

    def name(self, llama_name: str) -> str:
        return dict(self.renamed).get(llama_name, llama_name)


@dataclass(frozen=True, slots=True)
class Layer:
    block: Block | None  # None if only the layer's own `forward` knows how to join its parts.
    mixer: Mixer
    mlp: MLP


@dataclass(frozen=True, slots=True)
class LinearHead:
    """The logits are `scale` times the output embedding's result, then `softcap * tanh(logits / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True, slots=True)
class UnknownHead:
    reason: str


@dataclass(frozen=True, slots=True)
class ImageParts:
    """What images change in a language model, beside the embeddings of their placeholders."""

    spatial_positions: bool = False  # Whether RoPE reads a time, a height and a width.
    blocks_in_windows: bool = False  # Whether the tokens of an image see each other, in layers with a window,
    blocks_everywhere: bool = False  # and in the others too.
    pads_placeholders: bool = False  # Whether a placeholder with no image is embedded as padding.
    varlen_tower: bool = False  # Whether the tower is like Qwen's, and takes the patches of all images end to end.


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str  # The architecture, for messages.
    layers: tuple[Layer, ...]
    head: LinearHead | UnknownHead
    multimodal: bool  # Whether the layers are those of a language model inside a wrapper.
    causal: bool
    cross_attention: bool
    length_dependent_rope: str | None  # The type of a rotary embedding that changes with the batch's longest row.
    per_layer_settings: tuple[str, ...]  # What the config overrides for some layers, beyond the shape of their keys.
    images: ImageParts | None = None  # None if it takes none, or it is not known how.

    @property
    def borrows_keys(self) -> bool:
        return any(isinstance(layer.mixer, Attention) and layer.mixer.keys_from is not None for layer in self.layers)

    def reason_against_shared_prompts(self) -> str | None:
        """Why completions cannot share one pass over their prompt, in a batch with other rows, or None."""
        others = [layer.mixer for layer in self.layers if isinstance(layer.mixer, UnknownMixer)]
        if not self.causal:
            return "its attention is bidirectional"
        if layer_types := sorted({mixer.layer_type for mixer in others if mixer.layer_type}):
            return f"it has layers of type {', '.join(layer_types)}"
        if self.length_dependent_rope:
            return f"its {self.length_dependent_rope!r} rotary embedding may depend on the longest row in the batch"
        if others:
            return f"the {self.name!r} architecture is not among the known families"
        return None
