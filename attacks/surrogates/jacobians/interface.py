"""What every learned Jacobian offers to an attack."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor


class LearnedJacobian(ABC):
    """A linear stand-in for a step of a defence that autograd can't follow.

    The forward pass uses the step's real outputs, and `attach` sends their gradient back through the stand-in.
    Unless a subclass says otherwise, the step takes images to base inputs, of shape (inputs per image, images, ...).
    """

    probes_defense: ClassVar[bool] = False
    """Whether `linearize` calls the defence. A random one must then make the same draw as it did for the outputs."""

    @abstractmethod
    def linearize(self, inputs: Tensor) -> Tensor:
        """Returns a proxy for the step's outputs, whose gradient with respect to `inputs` is this Jacobian.

        The proxy's values need not be those of the outputs.
        """

    def attach(self, inputs: Tensor, outputs: Tensor | None) -> Tensor:
        """Returns the step's real `outputs`, made differentiable with respect to `inputs` through this Jacobian.

        `outputs` is None where the defence took another path for these inputs. The proxy's values are used then.
        """
        if outputs is None:
            outputs = self.linearize(inputs).detach()
        if not inputs.requires_grad:
            return outputs
        return with_gradient_of(outputs, self.linearize(inputs))


class IdentityJacobian(LearnedJacobian):
    """Plain BPDA: every base input's gradient goes to its image unchanged."""

    def linearize(self, inputs: Tensor) -> Tensor:
        """Returns the images as one base input each, which broadcasts over any number."""
        return inputs[None]


def with_gradient_of(values: Tensor, proxy: Tensor) -> Tensor:
    """Returns `values` unchanged, but with gradients flowing into `proxy`: the straight-through estimator."""
    return values + (proxy - proxy.detach())
