"""A built-in's stored results are reused for as long as its `version` stays, so its output must stay too.

If a change of yours fails one of these, raise that class's `version`, and put its new figures here.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn

from attacks import adapters, escalation, losses
from attacks.audit import checks
from attacks.base import Context, Threat
from attacks.evasion import search as evasion
from attacks.library import ApgdWithEot, AutoAttack, Square
from attacks.target import Target
from attacks.threats.criterion import refusal
from attacks.transfer import HighestLoss
from attacks.watched import Watched
from bench.config import registry
from bench.config.attack_plugin import stages_of
from bench.config.hashing.content import version_of
from bench.machine import devices
from bench.models.classifier import Classifier, Head, Passes
from defenses import sodef
from tests import models
from tests.diffusion import save_tiny_ddpm

RAND = AutoAttack.if_randomized
LONGER_RUNS = f"{registry.AUDIT_LONGER_RUNS}@attack=BPDA with the identity"
# Name -> its versions, and the mean and spread of the margins that it gives.
DEFENSES = {
    "none": ([1], [-1.2117, 0.61695]),
    "rfi": ([1], [-0.46612, 0.69215]),
    "rfi-opt": ([2], [-0.49862, 0.66869]),
    "rfi-classwise": ([1], [-1.2001, 0.88865]),
    "antiadv": ([1], [-4.2989, 2.179]),
    "sodef": ([1], [-1.4757, 0.7084]),
    "hedge": ([1], [-2.0465, 1.0225]),
    "tte": ([1], [2.9934, 2.5585]),
    "jpeg": ([1], [-0.82363, 0.6682]),
    "bit-depth": ([1], [-1.156, 0.79615]),
    "resize-pad": ([2], [-0.48536, 1.143]),
    "noise": ([1], [-6.4894, 2.912]),
    "ig-defense": ([1], [-1.8699, 0.82708]),
    "dent": ([1], [-1.3193, 0.86004]),
    "soap": ([2], [-0.54043, 0.6122]),
    "aid": ([2], [-1.2709, 0.63933]),
    "diffpure": ([1], [1.0943, 2.1448]),
    "smoothing": ([1], [-0.75, 2.3009]),
    "ttc": ([1], [-1.1913, 0.62721]),
    "clipure": ([1], [3.1342, 1.3875]),
    "meansparse": ([1], [-0.93622, 0.43828]),
    "mixednuts": ([1], [-0.48085, 0.19272]),
    "mta": ([1], [-1.3139, 0.67004]),
    "r-tpt": ([1], [-0.10098, 1.2057]),
    "tent": ([1], [0.53159, 1.5985]),
    "confidence": ([1], [-1.0371, 0.61028]),
    "squeeze": ([1], [-0.37559, 0.19679]),
    "mahalanobis": ([1], [-1.4388, 0.70451]),
    "logit-scale": ([1], [-1211.7, 616.95]),
    "random-subspace": ([1, 1], [0.12649, 0.67456]),
}
# Source and stage -> its versions, and in Linf, L2 and L1 its passes and the mean margin that it reaches.
ATTACKS = {
    ("autoattack", "apgd-ce"): ([1], [914, 0.19938], [928, -0.060863], [7852, -0.23137]),
    ("apgd-dlr", "apgd-dlr"): ([1], [934, 0.13819], [736, 0.0065682], [7852, -0.23137]),
    ("autoattack", "apgd-t"): ([1], [4007, 0.32951], [1994, 0.25698], [7476, -0.23137]),
    ("autoattack", "fab-t"): ([1], [12447, -0.1535], [9720, -0.071748], [14568, -0.22583]),
    ("square", "square"): ([1], [7697, -0.63448], [8216, -0.80632], [9744, -0.98913]),
    ("transfer", "transfer"): ([1], [0, 0.34927], [0, 0.38378], [0, 0.25194]),
    ("fast", "fast"): ([4], [677, 0.4421], [644, 0.45265], [2494, 0.39342]),
    ("eot", "eot"): ([3], [14560, 0.50877], [13440, 0.55406], [14496, 0.41708]),
    ("bpda", "bpda"): ([3], [1018, 0.45207], [2812, 0.4535], [9326, 0.39239]),
    ("evade", "evade"): ([2], [612, 0.20049], [567, 0.3085], [609, 0.25098]),
    ("resend", "resend"): ([2], [4548, 0.52558], [4472, 0.55461], [4596, 0.43124]),
    ("pgd", "pgd"): ([1], [534, 0.016145], [1124, 0.00042016], [1176, 0.0019332]),
    ("ascent", "ascent"): ([4], [862, 0.59434], [791, 0.61002], [941, 0.4083]),
    ("uncut", "uncut"): ([4], [870, 0.59434], [799, 0.61002], [949, 0.4083]),
    ("supplied", "supplied"): ([4], [1292, 0.59434], [1187, 0.61002], [1409, 0.4083]),
    ("inner", "inner"): ([5, 4], [1348, 0.59434], [1243, 0.61002], [1465, 0.4083]),
    ("way-back", "way-back"): ([5, 4], [1294, 0.56057], [1294, 0.58755], [1303, 0.3906]),
    ("local-way-back", "local-way-back"): ([4, 4], [712, -0.57635], [216, -0.65699], [1635, -0.58774]),
    ("hidden", "hidden"): ([4, 4], [458, 0.59434], [424, 0.61002], [496, 0.4083]),
    ("feature-matching", "feature-matching"): ([1], [5579, -0.63869], [6203, -0.71855], [3512, -0.12705]),
    ("gate", "gate"): ([2], [2730, -0.51835], [1921, 0.72313], [1911, -0.35025]),
    ("rays", "rays"): ([1], [3178, 0.054848], [3932, -0.06565], [6634, -0.71535]),
    (RAND, "apgd-dlr-rand"): ([1], [9744, 0.24758], [9744, 0.27802], [9744, -0.1524]),
    (registry.CURVE_SEARCH, "curve"): ([2], [10529, -0.032181], [10360, -0.028514], [10466, -0.027022]),
    (registry.RANDOM_CURVE_POINT, "curve"): ([1], [2770, 0.34929], [2730, 0.3839], [2762, 0.28629]),
    ("attacks.transfer:HighestLoss", "HighestLoss"): ([3], [1850, 0.37035], [1821, 0.3803], [3676, 0.31731]),
    ("attacks.audit.checks:Checks", "Checks"): ([6], [21809, -0.28833], [21366, -0.28099], [22754, -0.38135]),
    (LONGER_RUNS, "Longer"): ([4], [4097, -0.28833], [3470, -0.28099], [5518, -0.38135]),
    ("attacks.escalation:Escalation", "best-piece"): ([4], [3148, 0.42497], [2883, 0.45087], [3359, 0.38206]),
    ("attacks.escalation:Escalation", "square"): ([1], [10161, -0.70161], [552, -1.171], [12096, -0.9401]),
}
SETTINGS = {
    # By default these three would keep every direction of so small a network.
    "rfi": "rfi@k=1",
    "random-subspace": "random-subspace@k=1",
    "rfi-opt": "rfi-opt@grid=1+2+16",
    "diffpure": "diffpure@model=ddpm",
    "tent": "tent@rate=0.1",
    "clipure": "clipure@steps=3",
    "mixednuts": "mixednuts@source=other",
    "mta": "mta@views=12",
    "r-tpt": "r-tpt@views=12",
    "smoothing": "smoothing@sigma=0.05@draws=20",
}
THREATS = {"Linf": Threat("Linf", 0.03), "L2": Threat("L2", 0.14), "L1": Threat("L1", 0.33)}
# The longest loops run for this fraction of their length, so a change of that length still shows.
SHORTER = 10


@pytest.fixture(autouse=True)
def _shorter_loops(monkeypatch):
    monkeypatch.setattr(escalation, "QUERIES", [count // SHORTER for count in escalation.QUERIES])
    monkeypatch.setattr(evasion, "STEPS", evasion.STEPS // SHORTER)
    monkeypatch.setattr(checks, "QUERIES", checks.QUERIES // SHORTER)
    epochs = {phase: count // SHORTER for phase, count in sodef.MIN_EPOCH_IMAGES.items()}
    monkeypatch.setattr(sodef, "MIN_EPOCH_IMAGES", epochs)


def network():
    """A small classifier. It is smooth, so that rounding on other hardware stays small."""
    generator = torch.Generator().manual_seed(0)
    hidden = nn.Linear(36, 16)
    head = nn.Linear(16, 10)
    toy = models.linear()[1]
    hidden.weight.data = torch.cat([0.1 * toy.weight, torch.randn(6, 36, generator=generator)])
    hidden.bias.data = -0.5 * hidden.weight.sum(1)
    head.weight.data = 5 * torch.eye(10, 16) + 0.3 * torch.randn(10, 16, generator=generator)
    head.bias.data.zero_()
    layers = nn.Sequential(nn.Flatten(), hidden, nn.Tanh(), head).requires_grad_(False)
    return Classifier(layers, Head("3"), Passes())


def with_convolutions():
    """The same network, behind layers that change little."""
    front = [nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Conv2d(1, 1, 1)]
    for layer in front:
        layer.weight.data.fill_(1)
        layer.bias.data.zero_()
    return Classifier(nn.Sequential(*front, *network().network).requires_grad_(False), Head("6"), Passes())


def as_zero_shot(model):
    """The parts of a zero-shot model that its defences read."""

    def prompt(context):
        return model.head.weight + context.sin()

    prompt.context = torch.zeros_like(model.head.weight)
    return SimpleNamespace(
        features=lambda images: nn.functional.normalize(model.features(images)),
        head=model.head,
        prompts=["{}"],
        tunable_prompt=lambda tokens: prompt,
        embed_text=lambda prompts: model.head.weight[:2],
    )


def defense_figures(name):
    """A built-in defence's versions, and the mean and spread of its margins on the toy images."""
    if name == "diffpure":
        save_tiny_ddpm("ddpm")
    model = with_convolutions() if name in ("dent", "aid", "tent") else network()
    images, labels = models.toy_data(200)
    defense = registry.DEFENSES.build(SETTINGS.get(name, name))
    if name in ("clipure", "mta", "r-tpt"):
        model = as_zero_shot(model)
    if name == "meansparse":
        model.network[2] = nn.SiLU()
    if name == "mixednuts":
        model.source = lambda name: models.linear()
    train = SimpleNamespace(
        features=model.features(images),
        feature_batches=lambda: [model.features(images)],
        labels=labels,
        images_at=images.__getitem__,
        progress=lambda steps, name: steps,
        threat=("Linf", 0.03),
        device="cpu",
        attacked=lambda rows: images[rows] + 0.01,
        shared=lambda name, compute: compute(),
        count_robust=lambda candidates, rows: [1, 2, 0][: len(candidates)],
    )
    with devices.seeded(0):
        state = {key: value.detach() for key, value in defense.fit(model, train).items()}
        defended = defense.wrap(model, state)
        if getattr(defense, "remembers", False):
            defended(images)
        outputs = defended(images).detach()
    margins = refusal(outputs) if getattr(defense, "rejects", False) else losses.margin(outputs, labels)
    return version_of(type(defense)), [float(margins.mean()), float(margins.std())]


def watched(model, stage, images):
    """The model behind the kind of obstacle that one of the audit's adaptive attacks is for."""
    obstacles = {
        "ascent": lambda x: x,
        "way-back": lambda x: (0.9 * x + 0.1 * x.flip(-1)).detach(),
        "local-way-back": lambda x: ((x + x.flip(-1)) / 2 + 0.02 * torch.sin(80 * (x - x.flip(-1)))).detach(),
        "gate": lambda x: torch.where(x[:, :, 5:, 5:].abs() > 0.51, x.flip(-1), x),
    }

    def defended(images):
        if stage == "feature-matching":
            return model.head(model.features(images).detach().tanh())
        images = obstacles.get(stage, Tensor.detach)(images)
        return (model(images) + model.network(images)) / 2 if stage == "hidden" else model(images)

    return Watched(
        defended,
        model,
        model.features,
        model.passes.recording,
        devices.seeded,
        images[0],
        randomized=False,
        surrogate=model,
        intercepting=model.passes.intercepting,
    )


def target(model, attack):
    """The model behind the kind of obstacle that the attack's gradients are for."""
    gradients = getattr(attack, "gradients", None)
    if gradients == "averaged" or isinstance(attack, ApgdWithEot):
        return Target([lambda images: model(images + 0.01 * torch.randn(images.shape))], 100, draws=2, randomized=True)
    if gradients == "surrogate":
        mixed = adapters.Surrogate(lambda images: model(0.9 * images + 0.1 * images.flip(-1)), stand_in=model)
        return Target([mixed], 100)
    return Target([model], 100)


@cache
def transfer_examples(threat):
    """One batch of them, the runner-up target's, which leaves the attacks something to find."""
    with devices.seeded(0):
        batches = HighestLoss().run(Target([network()], 100), *models.toy_data(24), Context(threat, 0, 10))
    return (batches[1],)


def is_l1_apgd(stage, norm):
    return stage.startswith("apgd") and norm == "L1"


def attack_figures(source, stage, norm):
    """A built-in attack's versions, its passes on the toy images, and the mean margin that it reaches."""
    attack = stages_of(source)[stage]
    threat = THREATS[norm]
    model = network()
    if isinstance(attack, Square):
        attack = replace(attack, queries=attack.queries // SHORTER)
    if isinstance(attack, ApgdWithEot):
        attack = replace(attack, draws=attack.draws // SHORTER)
    images, labels = models.toy_data(24)
    context = Context(threat, 0, 10, transfer_examples(threat), watched(model, stage, images))
    with devices.seeded(0):
        points = attack.run(target(model, attack), images, labels, context)
    passes = model.passes.forward + model.passes.backward
    margins = [losses.margin(model(batch), labels) for batch in points.view(-1, *images.shape)]
    # Where such a run ends, once it has broken an image, hangs on rounding. Which images it breaks doesn't.
    highest = 0 if is_l1_apgd(stage, norm) else torch.inf
    return version_of(type(attack)), [passes, float(torch.cat(margins).clamp(max=highest).mean())]


def built_in_stages():
    """A (source, stage) for each class of attack that is built in."""
    sources = [
        *(name for name in registry.ATTACKS.built_in if name != "examples"),  # it goes by its file
        RAND,
        registry.CURVE_SEARCH,
        registry.RANDOM_CURVE_POINT,
        registry.TRANSFER_ATTACK,
        registry.AUDIT_TESTS,
        LONGER_RUNS,
        "attacks.escalation:Escalation",
    ]
    by_class = {type(attack): (source, name) for source in sources for name, attack in stages_of(source).items()}
    return list(by_class.values())


@pytest.mark.parametrize("name", registry.DEFENSES.built_in)
def test_a_defence_gives_what_its_version_gave(name):
    versions, figures = DEFENSES[name]
    actual_versions, actual_figures = defense_figures(name)
    tolerance = 0.02 if name in ("sodef", "jpeg") else 1e-3
    assert actual_versions == versions
    assert actual_figures == pytest.approx(figures, rel=tolerance)


@pytest.mark.parametrize(
    ("source", "stage", "norm"),
    [
        pytest.param(source, stage, norm, marks=[] if norm == "Linf" else pytest.mark.slow)
        for source, stage in built_in_stages()
        for norm in THREATS
    ],
)
def test_an_attack_gives_what_its_version_gave(source, stage, norm):
    versions, *in_each_norm = ATTACKS[source, stage]
    figures = dict(zip(THREATS, in_each_norm, strict=False))[norm]
    # The obstacle that this one is for amplifies rounding.
    tolerance = 0.25 if stage == "local-way-back" else 0.01
    actual_versions, actual_figures = attack_figures(source, stage, norm)
    assert actual_versions == versions
    assert actual_figures == pytest.approx(figures, rel=tolerance, abs=2e-3)


def test_the_figures_tell_fast_from_its_adaptive_forms():
    fast, eot, bpda = (ATTACKS[name, name][1:] for name in ("fast", "eot", "bpda"))
    for in_one_norm in zip(fast, eot, bpda, strict=True):
        fewest, middle, most = sorted(passes for passes, _ in in_one_norm)
        assert middle / fewest > 1.05
        assert most / middle > 1.05
