from attacks.base import Context, Threat
from attacks.escalation import GrowingSquare
from attacks.target import Target
from tests import models


def test_the_fallback_square_grows_only_while_it_breaks_images():
    model = models.linear()
    calls = []
    images = models.toy_data(20)[0]
    target = Target([lambda images: calls.append(1) or model(images)], 100)
    for eps, fewest, most in ((1e-5, 200, 210), (0.045, 1200, 6220)):
        calls.clear()
        GrowingSquare().run(target, images, model(images).argmax(1), Context(Threat("Linf", eps), 0, 10))
        assert fewest <= len(calls) <= most
