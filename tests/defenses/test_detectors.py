from functools import partial

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.covariance import EmpiricalCovariance

from bench.config import grammar
from bench.config.defense_plugin import DefensePlugin
from defenses import mahalanobis
from defenses.base import UnsuitedError
from defenses.chain import Chain
from defenses.detector import held_out_rows, threshold_for
from defenses.squeeze import median
from tests import models
from tests.defenses.building import as_model, as_train, smooth_network
from tests.kinds_of_defense import Margin, Unfitted

IMAGES, LABELS = models.toy_data(400)


def fitted(text, network):
    """The network behind the detector or chain that `text` names, and the training split that it was fitted on."""
    model = as_model(network)
    train = as_train(model, IMAGES, LABELS)
    (named,) = grammar.defenses([text], None)
    defense = DefensePlugin.load(named).instance
    return defense.wrap(model, defense.fit(model, train)), train


def refused(module, images):
    """A mask of the images for which the last output, the refusal, is the largest."""
    outputs = module(images)
    return outputs.argmax(1) == outputs.shape[1] - 1


@pytest.mark.parametrize(("name", "share"), [("confidence", 1), ("squeeze", 1), ("mahalanobis", 0.2)])
@pytest.mark.parametrize("rate", [0, 0.1])
def test_a_detector_refuses_its_rate_of_the_held_out_images_and_keeps_the_logits(name, share, rate):
    network = smooth_network()
    module, train = fitted(f"{name}@rate={rate}", network)
    images = IMAGES[held_out_rows(train, share)]
    assert refused(module, images).sum() == rate * len(images)
    torch.testing.assert_close(module(images)[:, :-1], network(images))


def test_the_median_is_scipys():
    images = torch.rand(3, 2, 7, 5)
    assert np.array_equal(median(images), ndimage.median_filter(images.numpy(), size=(1, 1, 2, 2)))


def test_mahalanobis_distances_are_scikit_learns_on_the_images_that_are_not_held_out(monkeypatch):
    monkeypatch.setattr(mahalanobis, "whitening_matrix", partial(mahalanobis.whitening_matrix, ridge=0))
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 8), torch.nn.Linear(8, 10))
    module, train = fitted("mahalanobis", network.requires_grad_(False))
    rows = np.setdiff1d(np.arange(400), held_out_rows(train, 0.2))
    features = network[:2](IMAGES).double().numpy()
    labels = LABELS.numpy()
    means = np.stack([features[rows][labels[rows] == label].mean(0) for label in range(10)])
    shared = EmpiricalCovariance(assume_centered=True).fit(features[rows] - means[labels[rows]])
    expected = np.min([shared.mahalanobis(features - mean) for mean in means], 0) ** 0.5
    _, distances = module.score(module.model, IMAGES)
    np.testing.assert_allclose(distances, expected, rtol=1e-3)


@pytest.mark.parametrize(("rate", "count"), [(0, 0), (1 / 3, 1), (1, 3)])
def test_a_threshold_can_refuse_none_or_all(rate, count):
    scores = torch.tensor([-3.0, -1.0, -2.0])
    assert (scores > threshold_for(scores, rate)).sum() == count


def test_a_chain_refuses_what_a_detector_anywhere_in_it_refuses():
    network = smooth_network()
    inner, _ = fitted("confidence@rate=0.3", network)
    behind_rounding, _ = fitted("bit-depth+confidence@rate=0.3", network)
    rounded = (IMAGES * 7).round() / 7
    torch.testing.assert_close(behind_rounding(IMAGES), inner(rounded))

    both, _ = fitted("mahalanobis@rate=0.3+confidence@rate=0.3", network)
    outer, _ = fitted("mahalanobis@rate=0.3", network)
    assert torch.equal(refused(both, IMAGES), refused(outer, IMAGES) | refused(inner, IMAGES))
    assert refused(both, IMAGES).sum() > refused(inner, IMAGES).sum()


def test_a_chain_that_hands_its_detector_a_mixed_batch_is_refused():
    class Doubled(Unfitted):
        def apply(self, model, images):
            return model(torch.cat([images, images.flip(-1)])).unflatten(0, (2, -1)).mean(0)

    state = {"shape": torch.tensor(models.SHAPE)}
    with pytest.raises(UnsuitedError, match="Put the detector first"):
        Chain({"outer": Doubled(), "inner": Margin()}).wrap(as_model(smooth_network()), state)(IMAGES[:4])
