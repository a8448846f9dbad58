import pytest
import torch
from pyautoattack import AutoAttack

from attacks.base import Context, Threat
from attacks.library import ApgdCe, ApgdDlr, ApgdTargeted, FabTargeted
from attacks.target import Target
from bench.data.sources import digits
from bench.models.loaders import demo

# The library's own code goes from each target to the next, so more would only repeat the same loop.
TARGETS = 2
ATTACKS = {"apgd": ApgdCe, "apgd_dlr": ApgdDlr, "apgd_targeted": ApgdTargeted, "fab": FabTargeted}


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.15)])
@pytest.mark.parametrize("name", ATTACKS)
def test_our_loops_ask_for_gradients_at_the_librarys_points(name, norm, eps):
    model = demo.model().requires_grad_(False)
    images = digits("test").images()[:4]
    labels = digits("test").labels[:4]
    library = AutoAttack(model, norm=norm, eps=eps, seed=0)
    library.apgd.loss = "dlr" if name == "apgd_dlr" else "ce"
    peer = getattr(library, name.removesuffix("_dlr"))
    peer.seed = 0
    peer.targeted = name == "fab"
    peer.n_target_classes = TARGETS
    points = []

    def record_differentiated_points(_, inputs):
        (batch,) = inputs
        if batch.requires_grad:
            points.append(batch.detach().clone())

    model.register_forward_pre_hook(record_differentiated_points)
    peer.perturb(images, labels)
    theirs = torch.stack(points)
    points.clear()
    ATTACKS[name]().run(Target([model], 100), images, labels, Context(Threat(norm, eps), 0, TARGETS + 1))
    ours = torch.stack(points)

    assert len(theirs) >= 100
    assert len(ours) == len(theirs)
    if name == "fab":
        # Our projection rounds otherwise, and FAB's later steps amplify that.
        torch.testing.assert_close(ours[:5], theirs[:5], atol=1e-3, rtol=0)
    else:
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_under_reduced_precision_fab_leaves_the_boundary_so_that_float32_agrees():
    exact = demo.model().requires_grad_(False)
    threat = Threat("Linf", 0.3)
    images = digits("test").images()[:40]
    labels = exact(images).argmax(1)

    def rounded(images):
        return exact(images + (images.half().float() - images).detach())  # to TF32's ten bits

    rejected = {}
    for tolerance in (1e-4, 2e-3):
        points = FabTargeted().run(Target([rounded], 100, tolerance=tolerance), images, labels, Context(threat, 0, 2))
        found = (points != images).flatten(1).any(1)
        assert found.sum() > 10
        assert threat.admits(points, images).all()
        rejected[tolerance] = int((found & (exact(points).argmax(1) == labels)).sum())
    assert rejected[1e-4] > 0
    assert rejected[2e-3] == 0
