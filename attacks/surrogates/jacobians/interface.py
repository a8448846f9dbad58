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
        """A stand-in for the outputs of a defence's non-differentiable step, with this Jacobian as its gradient.

        BPDA uses only its gradient, so its values need not be those of the real outputs.
        """

    def attach(self, inputs: Tensor, outputs: Tensor | None) -> Tensor:
        """BPDA: returns the real `outputs` of a defence's step, with gradients going to `inputs` through this Jacobian.

        `outputs` is None where they couldn't be observed for these inputs. The linear stand-in's values are used then.
        """
        if outputs is None:
            outputs = self.linearize(inputs).detach()
        if not inputs.requires_grad:
            return outputs
        return with_gradient_of(outputs, self.linearize(inputs))


class IdentityJacobian(LearnedJacobian):
    """Plain BPDA: every base input's gradient goes to its image unchanged."""

    def linearize(self, inputs: Tensor) -> Tensor:
        """Returns the images themselves as the stand-in for a defence's preprocessing, which is plain BPDA.

        The new first dimension broadcasts over however many versions of each image the defence makes.
        """
        return inputs[None]


def with_gradient_of(values: Tensor, proxy: Tensor) -> Tensor:
    """Returns `values` unchanged, but with gradients flowing into `proxy`: the straight-through estimator."""
    return values + (proxy - proxy.detach())
