import pytest
import torch
from torch import nn

from attacks.surrogates.jacobians.dense_map import DenseMap
from attacks.surrogates.jacobians.traced_map import TracedMap
from tests.attacks.toy import watching


@pytest.mark.parametrize("way", [DenseMap, TracedMap])
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x.flip(-1).roll(3, 2),
        lambda x: nn.functional.pad(nn.functional.avg_pool2d(x.flip(1), 3, 1), (2, 0, 0, 2)),
        lambda x: torch.cat([x.flip(-1), x.transpose(2, 3)]),
        lambda x: torch.stack([x.flip(-1), x.transpose(2, 3)], 1).flatten(0, 1),
    ],
)
def test_a_learned_map_is_the_transformation_itself(way, transform):
    images = 0.25 + torch.rand(5, 3, 12, 12) / 2
    watched = watching(transform, images)
    learned = way.learn(watched, images, 0.05)
    other = images.flip(0)
    change = watched.look(images)[1] - watched.look(other)[1]
    torch.testing.assert_close(learned(images) - learned(other), change, atol=5e-3, rtol=0)
