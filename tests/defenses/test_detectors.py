from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.covariance import EmpiricalCovariance

from bench.config import grammar
from bench.config.defense_plugin import DefensePlugin
from defenses.base import UnsuitedError
from defenses.chain import Chain
from defenses.detector import held_out, threshold_for
from defenses.squeeze import median
from tests import models
from tests.defenses.building import as_model, smooth_network
from tests.kinds_of_defense import Margin, Unfitted

IMAGES, LABELS = models.toy_data(400)


def built(text, network):
    model = as_model(network)

    def train(model):
        return SimpleNamespace(
            labels=LABELS,
            images_at=IMAGES.__getitem__,
            feature_batches=lambda: iter(model.features(IMAGES).split(150)),
            image_shape=models.SHAPE,
            device=torch.device("cpu"),
            seen_by=train,
        )

    defense = DefensePlugin.load(grammar.defenses([text], None)[0]).instance
    return defense.wrap(model, defense.fit(model, train(model))), train(model)


def refused(module, images):
    outputs = module(images)
    return outputs.argmax(1) == outputs.shape[1] - 1


@pytest.mark.parametrize(("name", "share"), [("confidence", 1), ("squeeze", 1), ("mahalanobis", 0.2)])
@pytest.mark.parametrize("rate", [0, 0.1])
def test_a_detector_refuses_its_rate_of_the_held_out_images_and_keeps_the_logits(name, share, rate):
    network = smooth_network()
    module, train = built(f"{name}@rate={rate}", network)
    images = IMAGES[held_out(train, share)]
    assert refused(module, images).sum() == rate * len(images)
    torch.testing.assert_close(module(images)[:, :-1], network(images))


def test_the_median_is_scipys():
    images = torch.rand(3, 2, 7, 5)
    assert np.array_equal(median(images), ndimage.median_filter(images.numpy(), size=(1, 1, 2, 2)))


def test_mahalanobis_distances_are_scikit_learns_on_the_images_that_are_not_held_out(monkeypatch):
    monkeypatch.setattr("defenses.mahalanobis.RIDGE", 0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 8), torch.nn.Linear(8, 10))
    module, train = built("mahalanobis", network.requires_grad_(False))
    fitted = np.setdiff1d(np.arange(400), held_out(train, 0.2))
    features = network[:2](IMAGES).double().numpy()
    labels = LABELS.numpy()
    means = np.stack([features[fitted][labels[fitted] == label].mean(0) for label in range(10)])
    shared = EmpiricalCovariance(assume_centered=True).fit(features[fitted] - means[labels[fitted]])
    expected = np.min([shared.mahalanobis(features - mean) for mean in means], 0) ** 0.5
    np.testing.assert_allclose(module.score(module.model, IMAGES)[1], expected, rtol=1e-3)


def test_a_threshold_can_refuse_none_or_all():
    scores = torch.tensor([-3.0, -1.0, -2.0])
    assert [int((scores > threshold_for(scores, rate)).sum()) for rate in (0, 1 / 3, 1)] == [0, 1, 3]


def test_a_chain_refuses_what_a_detector_anywhere_in_it_refuses():
    network = smooth_network()
    inner = built("confidence@rate=0.3", network)[0]
    rounded = (IMAGES * 7).round() / 7
    torch.testing.assert_close(built("bit-depth+confidence@rate=0.3", network)[0](IMAGES), inner(rounded))
    both = built("mahalanobis@rate=0.3+confidence@rate=0.3", network)[0]
    outer = built("mahalanobis@rate=0.3", network)[0]
    assert torch.equal(refused(both, IMAGES), refused(outer, IMAGES) | refused(inner, IMAGES))
    assert refused(both, IMAGES).sum() > refused(inner, IMAGES).sum()


def test_a_chain_that_hands_its_detector_a_mixed_batch_is_refused():
    class Doubled(Unfitted):
        def apply(self, model, images):
            return model(torch.cat([images, images.flip(-1)])).unflatten(0, (2, -1)).mean(0)

    state = {"shape": torch.tensor(models.SHAPE)}
    with pytest.raises(UnsuitedError, match="Put the detector first"):
        Chain({"outer": Doubled(), "inner": Margin()}).wrap(as_model(smooth_network()), state)(IMAGES[:4])
