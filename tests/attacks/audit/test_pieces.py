import pytest
import torch

from attacks.audit.checks import PIECES
from attacks.audit.pieces import RANDOM_DRAWS, Ascent, ExactWayBack, LocalWayBack, Supplied, WayBack
from attacks.base import Context, Threat
from attacks.target import Target
from defenses.squeeze import median
from tests import models
from tests.attacks.toy import behind, plain, watching
from tests.helpers import IMAGES, LABELS


@pytest.mark.parametrize("noise", [0, 0.1])
def test_the_way_back_through_a_median_is_measured_where_the_mean_map_is_only_a_blur(noise):
    images = (0.1 + 0.8 * torch.rand(8, 1, 20, 20)).requires_grad_()
    weights = torch.randn(400)
    (exact,) = torch.autograd.grad((median(images).flatten(1) @ weights).sum(), images)
    watched = watching(lambda images: median(images) + noise * torch.randn_like(images), images.detach(), noise > 0)
    likeness = []
    draws = RANDOM_DRAWS if noise else 1
    for piece in (WayBack(), LocalWayBack()):
        route = piece.routes(watched, images.detach(), Context(Threat("Linf", 0.1), 0, 400))(None)
        gradient = Target([route], 8, draws).gradient(images, lambda outputs: outputs[:, :400] @ weights)[2]
        likeness.append(torch.cosine_similarity(gradient.flatten(1), exact.flatten(1)).mean())
    assert likeness[0] + 0.15 < likeness[1]


def test_the_exact_way_back_is_the_true_gradient_of_two_views_behind_a_branch_and_a_median():
    def views(images):
        moved = torch.where(images.mean((1, 2, 3), keepdim=True) > 0.5, images.roll(3, 2), images.flip(3))
        return torch.cat([median(moved), median(images).flip(2)])

    images = 0.2 + 0.6 * torch.rand(4, 1, 20, 20) + torch.tensor([-0.1, 0.1] * 2).view(-1, 1, 1, 1)
    weights = torch.randn(400)
    (exact,) = torch.autograd.grad((views(images.requires_grad_()).flatten(1) @ weights).sum(), images)
    route = ExactWayBack().routes(
        watching(views, images.detach()), images.detach(), Context(Threat("Linf", 0.1), 0, 400)
    )
    gradient = Target([route(None)], 8).gradient(images, lambda outputs: outputs[:, :400] @ weights)[2]
    assert torch.cosine_similarity(gradient.flatten(1), exact.flatten(1)).min() > 0.98


@pytest.mark.parametrize(
    "transform", [lambda x: x.flip(3), lambda x: median((x * 7).round() / 7)], ids=["linear", "rounded"]
)
def test_it_is_not_paid_for_where_one_map_holds_or_small_probes_move_nothing(transform):
    images = torch.rand(4, 1, 20, 20)
    assert ExactWayBack().routes(watching(transform, images), images, Context(Threat("Linf", 0.1), 0, 400)) is None


@pytest.mark.parametrize("piece", PIECES, ids=lambda piece: type(piece).__name__)
def test_a_piece_says_when_it_does_not_apply(piece):
    model, context = behind(plain)
    points = piece.run(model, IMAGES[:4], LABELS[:4], context)
    applies = isinstance(piece, Ascent)
    assert context.findings == ({} if applies else {"applied": False})
    assert torch.equal(points, IMAGES[:4]) != applies


def raising_for_gradients(error):
    def defense(base, images):
        if images.requires_grad:
            raise error
        return base(images)

    return defense


def test_a_piece_does_not_apply_where_asking_for_its_gradient_raises():
    model, context = behind(raising_for_gradients(RuntimeError("Can't call numpy()")))
    Ascent().run(model, IMAGES[:4], LABELS[:4], context)
    assert context.findings == {"applied": False}


@pytest.mark.parametrize("text", ["CUDA error: an illegal memory access was encountered", "CUDA out of memory"])
def test_a_fault_of_the_device_is_not_taken_for_a_missing_gradient(text):
    model, context = behind(raising_for_gradients(RuntimeError(text)))
    with pytest.raises(RuntimeError, match=text):
        Ascent().run(model, IMAGES[:4], LABELS[:4], context)


def test_a_piece_that_raises_in_its_search_lets_the_error_out():
    def defense(base, images):
        assert len(images) != 12, "underflow"
        return base(images)

    model, context = behind(defense)
    with pytest.raises(AssertionError, match="underflow"):
        Ascent().run(model, IMAGES[:12], LABELS[:12], context)


def test_a_surrogate_that_works_in_place_does_not_change_what_the_defence_is_shown():
    linear = models.linear()
    model, context = behind(plain, surrogate=lambda images: linear(images.mul_(2)))
    climber = Supplied().climber(Supplied().routes(context.watched, IMAGES, context)(None), model, context)
    assert torch.equal(climber.route.logits(climber.route(IMAGES[:4])), model(IMAGES[:4]))
