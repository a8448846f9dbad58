import torch

from attacks.transfer import HighestLoss
from bench.models.loaders import demo
from tests.attacks.toy import attack_digits


def test_transfer_offers_high_loss_points_where_the_attack_failed():
    points, images, labels = attack_digits(HighestLoss())
    model = demo.model()
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    failed = model(points[0]).argmax(1) == labels
    assert failed.sum() > 10
    assert (loss(model(points[-1]), labels) > loss(model(images), labels))[failed].all()
