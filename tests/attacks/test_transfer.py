import torch

from attacks.transfer import HighestLoss
from bench.models.loaders import demo
from tests.attacks.toy import attack_digits


def test_transfer_offers_high_loss_points_where_the_attack_failed():
    candidates, images, labels = attack_digits(HighestLoss())
    model = demo.model()
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    highest_margin, *_, highest_cross_entropy = candidates
    failed = model(highest_margin).argmax(1) == labels
    assert failed.sum() > 10
    assert (loss(model(highest_cross_entropy), labels) > loss(model(images), labels))[failed].all()
