import pytest
import torch
from torch import nn

from attacks.threats.criterion import MISCLASSIFICATION
from bench.config.hashing import content
from bench.models.classifier import Classifier, Head, Passes
from bench.models.conforming import conform
from bench.models.copies import shallow_copy, with_unregistered_modules_frozen
from bench.models.loading import frozen_copy
from bench.models.logits_adapter import GradAndPrecisionFixes, LogitsAdapter, as_logits
from tests import models
from tests.ways import Around, Ensemble

IMAGES, _ = models.toy_data(4)
INF = torch.inf


def conformed(network):
    """A frozen copy of `network`, and what `conform` makes of that copy."""
    frozen = frozen_copy(network, "")
    return frozen, conform(frozen, shallow_copy(frozen), IMAGES, "")


def test_only_a_class_at_minus_infinity_leaves_a_prediction():
    logits = torch.tensor([[-INF, -1, -2], [-INF, -INF, -INF], [-INF, torch.nan, 0], [-INF, INF, 0]])
    assert MISCLASSIFICATION.predictions(as_logits(logits.half())).tolist() == [1, -1, -1, -1]


def test_probabilities_that_are_all_zero_are_no_prediction():
    nothing = LogitsAdapter(
        Around(models.linear(), lambda net, x: (0 * net(x).softmax(1)).log()), GradAndPrecisionFixes(log_classes=10)
    )
    assert MISCLASSIFICATION.predictions(nothing(IMAGES)).tolist() == [-1] * 4


@pytest.mark.parametrize("combine", [lambda p: p, lambda p: (p + p) / 2], ids=["one softmax", "an ensemble's mean"])
def test_log_probabilities_have_the_values_and_gradients_of_log_softmax(combine):
    scores = torch.tensor([[0.0, -300, -500]], requires_grad=True)
    found = LogitsAdapter(
        Around(nn.Softmax(1), lambda net, x: combine(net(x)).log()), GradAndPrecisionFixes(log_classes=3)
    )(scores)
    assert found.tolist() == [[0, -300, -500]]
    (gradient,) = torch.autograd.grad(found[0, 1], scores)
    assert gradient.flatten().tolist() == pytest.approx([-1, 1, 0])


def test_a_plain_model_is_left_as_it_is():
    frozen, network = conformed(models.convolutional())
    assert network is frozen


@pytest.mark.filterwarnings("ignore")
def test_torchscript_with_half_weights_and_a_cast_inside_runs_as_it_was_saved():
    traced = torch.jit.trace(Around(models.linear().half(), lambda net, x: net(x.half())), IMAGES)
    _, network = conformed(traced)
    logits = network(IMAGES)
    assert logits.dtype == torch.float32
    assert logits.equal(traced(IMAGES).float())


def test_an_adapter_changes_neither_a_models_hash_nor_the_names_of_its_layers():
    frozen, network = conformed(Around(models.linear(), lambda net, x: net(x).softmax(1).log()))
    bare = Classifier(frozen, Head(None), Passes())
    adapted = Classifier(network, Head(None), Passes())
    assert isinstance(network, LogitsAdapter)
    assert content.of_state(adapted) == content.of_state(bare)
    assert adapted.layers.keys() == bare.layers.keys()
    with adapted.hooked({"network.1": lambda _, output: 0 * output}):
        assert adapted(IMAGES).unique().numel() == 1


def test_members_in_a_plain_list_are_put_in_eval_mode_but_never_in_the_callers_model():
    given = Ensemble(models.linear(), list, list)
    frozen = with_unregistered_modules_frozen(frozen_copy(given, ""), IMAGES)
    _, frozen_dropout, _ = frozen.kept[0]
    _, given_dropout, given_batch_norm = given.kept[0]
    assert not frozen_dropout.training
    assert given_dropout.training
    assert given_batch_norm.num_batches_tracked == 0


def test_members_in_a_plain_list_keep_their_hash_where_their_mode_has_no_effect():
    given = Ensemble(models.linear(), list, list)
    given.kept = [models.linear()] * 2
    frozen = frozen_copy(given, "")
    assert content.of_object(with_unregistered_modules_frozen(frozen, IMAGES)) == content.of_object(frozen)
