"""A language-model head as plain data, and how to read one from a model."""

from dataclasses import dataclass

from torch import Tensor, nn

from grpokit_loss._errors import check_number, check_vector
from grpokit_models import UnsupportedError, read_head


@dataclass(frozen=True)
class Head:
    """logits = logit_scale * (hidden @ weight.T + bias), then softcap * tanh(logits / softcap)."""

    weight: Tensor  # [V, H]
    bias: Tensor | None = None  # [V]
    softcap: float | None = None
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.weight, Tensor):
            raise TypeError(f"weight is a {type(self.weight).__name__}. Pass a tensor, or use head_of(model).")
        if self.weight.ndim != 2:
            raise ValueError(f"weight has shape {list(self.weight.shape)}. Pass [vocabulary size, hidden size].")
        if self.bias is not None:
            check_vector("bias", self.bias, len(self.weight), "vocabulary entry")
        if self.softcap is not None:
            check_number("softcap", self.softcap)
        check_number("logit_scale", self.logit_scale)


def head_of(model: nn.Module) -> Head:
    """The head of a transformers or PEFT causal language model, sharing its parameters.

    It describes everything from the input of `model.get_output_embeddings()` to the logits, with the adapters that
    are active now. Raises `UnsupportedError` where that is more than a `Head` can express.
    """
    try:
        linear, head = read_head(model)
        return Head(linear.weight, linear.bias, head.softcap, head.scale)
    except UnsupportedError:
        raise
    except Exception as error:  # Models and configs of unknown kinds fail in any way they like.
        raise UnsupportedError(f"reading the head raised {type(error).__name__}: {error}") from error
