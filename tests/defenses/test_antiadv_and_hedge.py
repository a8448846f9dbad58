import torch
import torch.nn.functional as F

from bench.data.sources import digits
from bench.machine import devices
from defenses.antiadv import AntiAdv
from defenses.hedge import Hedge

IMAGES = digits("test").images()[:32]


def test_antiadv_takes_two_unclamped_steps_in_three_forward_passes(model):
    predicted = model(IMAGES).argmax(1)
    delta = torch.zeros_like(IMAGES)
    for _ in range(2):
        point = (IMAGES + delta).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(point), predicted), point)
        delta -= 0.15 * gradient.sign()
    assert (IMAGES + delta).min() < 0  # so clamping would show
    forward_before = model.passes.forward
    backward_before = model.passes.backward
    with torch.no_grad():
        logits = AntiAdv().wrap(model, {})(IMAGES)
    assert model.passes.forward - forward_before == 3 * len(IMAGES)
    assert model.passes.backward - backward_before == 2 * len(IMAGES)
    torch.testing.assert_close(logits, model(IMAGES + delta))


def test_hedge_raises_the_summed_loss_inside_the_ball(model, train):
    seen = []
    with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())), devices.seeded(0):
        logits = Hedge().wrap(model, Hedge().fit(model, train))(IMAGES)
    points = torch.stack(seen)
    assert len(points) == 21
    assert (points - IMAGES).abs().max() <= 0.1 + 1e-6
    assert points.min() >= 0
    assert points.max() <= 1
    assert (logits.log_softmax(1).sum(1) < model(IMAGES).log_softmax(1).sum(1)).all()
