import torch

from attacks.audit.adaptive import Hidden
from attacks.target import Target
from tests import models
from tests.attacks.toy import behind
from tests.helpers import IMAGES, LABELS


def test_a_network_of_the_defences_own_is_watched_as_the_model_is():
    attack = Hidden()
    hidden = models.fragile().requires_grad_(False)

    def soft_defense(base, images):
        return hidden(images.flip(-1))

    model, context = behind(lambda base, images: torch.eye(10)[soft_defense(base, images.detach()).argmax(1)])
    surrogate = attack.build_surrogate(context.watched, IMAGES, context)
    images = IMAGES[:4].clone().requires_grad_()
    (true_gradient,) = torch.autograd.grad(soft_defense(context.watched.base, images)[:, 0].sum(), images)
    _, _, gradient = Target([surrogate.outputs], 8).gradient(images, lambda outputs: outputs[:, 0])
    torch.testing.assert_close(gradient, true_gradient, atol=0.02, rtol=0)

    (points,) = attack.run(model, IMAGES[:20], LABELS[:20], context)
    assert model.fooled(model(points), LABELS[:20]).any()
