import pytest
import torch
import torch.nn.functional as F

from attacks.surrogates.jacobians.dense import DenseJacobian
from attacks.surrogates.jacobians.traced import TracedJacobian
from tests.attacks.toy import watching

TRANSFORMS = {
    "rearranged": lambda x: x.flip(-1).roll(3, 2),
    "filtered and padded": lambda x: F.pad(F.avg_pool2d(x.flip(1), 3, 1), (2, 0, 0, 2)),
    "two batches": lambda x: torch.cat([x.flip(-1), x.transpose(2, 3)]),
    "two inputs by image": lambda x: torch.stack([x.flip(-1), x.transpose(2, 3)], 1).flatten(0, 1),
}


@pytest.mark.parametrize("kind", [DenseJacobian, TracedJacobian])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_learned_jacobian_of_a_linear_transformation_is_that_transformation(kind, transform):
    images = 0.25 + torch.rand(5, 3, 12, 12) / 2
    others = images.flip(0)
    watched = watching(transform, images)
    jacobian = kind.learn(watched, images, amplitude=0.05)
    _, base_inputs = watched.look(images)
    _, other_base_inputs = watched.look(others)
    predicted = jacobian.linearize(images) - jacobian.linearize(others)
    torch.testing.assert_close(predicted, base_inputs - other_base_inputs, atol=5e-3, rtol=0)
