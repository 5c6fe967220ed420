"""Finding the parameters that a backward pass did not reach."""

from torch import nn


def parameters_without_gradient(model: nn.Module) -> list[str]:
    """Names of the trainable parameters whose `.grad` is None. Call it after `backward` and before `zero_grad`.

    A gradient of zeros counts as present: it is the right one for LoRA's A matrices while B is still zero.
    """
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter.grad is None]
