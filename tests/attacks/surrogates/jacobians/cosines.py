"""Compares the gradient through a learned Jacobian with the true one."""

import torch

from attacks.target import Target


def cosines_with_true_gradient(surrogate, transform, images, weights, draws=1):
    """For each image, the cosine between the surrogate's gradient of `transform(images) @ weights` and autograd's.

    The surrogate must be of a defence from `toy.watching`, whose scores are the transformed pixels.
    """
    images = images.detach().requires_grad_()
    (true_gradient,) = torch.autograd.grad((transform(images).flatten(1) @ weights).sum(), images)
    model = Target([surrogate.outputs], 8, draws)
    _, _, gradient = model.gradient(images, lambda outputs: outputs[:, : len(weights)] @ weights)
    return torch.cosine_similarity(gradient.flatten(1), true_gradient.flatten(1))
