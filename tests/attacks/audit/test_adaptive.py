"""What all the adaptive attacks share: when they apply, and which errors they let out."""

import pytest
import torch

from attacks.audit.adaptive import ADAPTIVE_ATTACKS, Ascent, Supplied
from tests import models
from tests.attacks.toy import behind, plain
from tests.helpers import IMAGES, LABELS


@pytest.mark.parametrize("attack", ADAPTIVE_ATTACKS, ids=lambda attack: type(attack).__name__)
def test_only_plain_pgd_applies_to_an_undefended_model_and_the_others_say_so(attack):
    model, context = behind(plain)
    points = attack.run(model, IMAGES[:4], LABELS[:4], context)
    applies = isinstance(attack, Ascent)
    assert context.findings == ({} if applies else {"applied": False})
    assert torch.equal(points, IMAGES[:4]) != applies


def raising_for_gradients(error):
    def defense(base, images):
        if images.requires_grad:
            raise error
        return base(images)

    return defense


def test_an_attack_does_not_apply_where_asking_for_its_gradient_raises():
    model, context = behind(raising_for_gradients(RuntimeError("Can't call numpy()")))
    Ascent().run(model, IMAGES[:4], LABELS[:4], context)
    assert context.findings == {"applied": False}


@pytest.mark.parametrize("text", ["CUDA error: an illegal memory access was encountered", "CUDA out of memory"])
def test_a_fault_of_the_device_is_not_taken_for_a_missing_gradient(text):
    model, context = behind(raising_for_gradients(RuntimeError(text)))
    with pytest.raises(RuntimeError, match=text):
        Ascent().run(model, IMAGES[:4], LABELS[:4], context)


def test_an_attack_that_raises_in_its_search_lets_the_error_out():
    def raising_on_the_whole_batch(base, images):
        assert len(images) != 12, "underflow"
        return base(images)

    model, context = behind(raising_on_the_whole_batch)
    with pytest.raises(AssertionError, match="underflow"):
        Ascent().run(model, IMAGES[:12], LABELS[:12], context)


def test_a_supplied_surrogate_that_works_in_place_does_not_change_what_the_defence_is_shown():
    linear = models.linear()
    model, context = behind(plain, surrogate=lambda images: linear(images.mul_(2)))
    surrogate = Supplied().build_surrogate(context.watched, IMAGES, context)
    target = Supplied().pgd_for(surrogate.outputs, model, context).surrogate
    assert torch.equal(target.logits(target(IMAGES[:4])), model(IMAGES[:4]))
