"""Linear layers through oneDNN, whose matmul is twice as fast as PyTorch's default on some CPUs."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

DEFAULT = functional.linear


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


class Context(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Context, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (gradient,) = context.saved_tensors, gradients
        rows, needs = gradient.flatten(0, -2), context.needs_input_grad
        return (
            linear(gradient, weight.t()) if needs[0] else None,
            linear(rows.t(), inputs.flatten(0, -2).t()) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def differentiable(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    apply: Any = Linear.apply
    result: Tensor = apply(inputs, weight, bias)
    return result


def use_onednn(is_on: bool) -> None:
    """For every `nn.Linear`, and whatever else calls `functional.linear`."""
    module: Any = functional
    module.linear = differentiable if is_on else DEFAULT
