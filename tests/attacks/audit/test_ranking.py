from dataclasses import replace
from functools import partial

import torch

from attacks.audit import ranking
from attacks.audit.pieces import Inner, UncutAscent, WayBack
from tests.attacks.toy import behind
from tests.helpers import IMAGES, LABELS


def rolled(base, images):
    return base(torch.from_numpy(images.detach().numpy()).roll(2, 3))


def test_in_the_audit_only_the_piece_that_works_is_paid_for_and_its_trial_only_once():
    model, context = behind(rolled)
    assert ranking.worthwhile(context, model, IMAGES) == [WayBack.title]
    passes = context.watched.base.passes
    before = context.watched.base.passes.forward
    in_audit = replace(context, findings={}, worthwhile=partial(ranking.worthwhile, context))
    Inner().run(model, IMAGES[:8], LABELS[:8], in_audit)
    assert in_audit.findings == {"applied": False}
    assert passes.forward == before
    Inner().run(model, IMAGES[:8], LABELS[:8], context)
    assert context.findings == {}


def test_what_was_learned_before_changes_no_result():
    model, context = behind(rolled)
    context.watched.sample = IMAGES[:16]
    labels = model(IMAGES[20:30]).argmax(1)
    found = []
    for _ in range(2):
        torch.manual_seed(1)
        found.append(ranking.BestPiece().run(model, IMAGES[20:30], labels, context))
    assert torch.equal(*found)
    assert model.fooled(model(found[0][0]), labels).any()


def test_a_piece_that_won_its_trial_runs_on_images_that_would_not_have_shown_its_need():
    def cut_for_class_zero(base, images):
        logits = base(images)
        return torch.where(logits.argmax(1, keepdim=True) == 0, logits.detach(), logits)

    model, context = behind(cut_for_class_zero)
    predicted = model(IMAGES).argmax(1)
    others = IMAGES[predicted == 5][:8]
    assert UncutAscent().routes_for(others, context) is None
    context.watched.sample = IMAGES[predicted == 0][:8]
    assert UncutAscent().routes_for(others, context) is not None
