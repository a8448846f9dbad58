import pytest
import torch
from torch import nn

from attacks.threats.criterion import MISCLASSIFICATION
from bench.config.hashing import content
from bench.models.boundary import Boundary, Remedies, as_logits
from bench.models.classifier import Classifier, Head, Passes, shallow_copy
from bench.models.conforming import conform
from bench.models.loading import frozen_copy, with_unregistered_modules_frozen
from tests import models
from tests.ways import Around, Ensemble

IMAGES = models.toy_data(4)[0]
INF = torch.inf


def conformed(network):
    frozen = frozen_copy(network, "")
    return frozen, conform(frozen, shallow_copy(frozen), IMAGES, "")


def test_only_a_class_at_minus_infinity_leaves_a_prediction():
    logits = torch.tensor([[-INF, -1, -2], [-INF, -INF, -INF], [-INF, torch.nan, 0], [-INF, INF, 0]])
    assert MISCLASSIFICATION.predictions(as_logits(logits.half())).tolist() == [1, -1, -1, -1]


def test_probabilities_that_are_all_zero_are_no_prediction():
    nothing = Boundary(Around(models.linear(), lambda net, x: (0 * net(x).softmax(1)).log()), Remedies(log_classes=10))
    assert MISCLASSIFICATION.predictions(nothing(IMAGES)).tolist() == [-1] * 4


@pytest.mark.parametrize("copy", [lambda p: p, lambda p: (p + p) / 2])
def test_log_probabilities_have_the_values_and_gradients_of_log_softmax(copy):
    scores = torch.tensor([[0.0, -300, -500]], requires_grad=True)
    found = Boundary(Around(nn.Softmax(1), lambda net, x: copy(net(x)).log()), Remedies(log_classes=3))(scores)
    assert found.tolist() == [[0, -300, -500]]
    assert torch.autograd.grad(found[0, 1], scores)[0][0].tolist() == pytest.approx([-1, 1, 0])


def test_a_plain_model_is_left_as_it_is():
    frozen, network = conformed(models.convolutional())
    assert network is frozen


@pytest.mark.filterwarnings("ignore")
def test_torchscript_with_half_weights_and_a_cast_inside_runs_as_it_was_saved():
    traced = torch.jit.trace(Around(models.linear().half(), lambda net, x: net(x.half())), IMAGES)
    logits = conformed(traced)[1](IMAGES)
    assert logits.dtype == torch.float32
    assert logits.equal(traced(IMAGES).float())


def test_a_boundary_changes_neither_a_models_hash_nor_the_names_of_its_layers():
    frozen, network = conformed(Around(models.linear(), lambda net, x: net(x).softmax(1).log()))
    bare, bounded = (Classifier(each, Head(None), Passes()) for each in (frozen, network))
    assert isinstance(network, Boundary)
    assert content.of_state(bounded) == content.of_state(bare)
    assert bounded.layers.keys() == bare.layers.keys()
    with bounded.hooked({"network.1": lambda _, output: 0 * output}):
        assert bounded(IMAGES).unique().numel() == 1


def test_members_in_a_plain_list_change_their_mode_only_where_it_matters_and_never_in_the_callers_model():
    given = Ensemble(models.linear(), list, list)
    assert not with_unregistered_modules_frozen(frozen_copy(given, ""), IMAGES).kept[0][1].training
    assert given.kept[0][1].training
    assert given.kept[0][2].num_batches_tracked == 0
    given.kept = [models.linear()] * 2
    frozen = frozen_copy(given, "")
    assert content.of_object(with_unregistered_modules_frozen(frozen, IMAGES)) == content.of_object(frozen)
