"""The defences that the field compares with, each beside something that shares none of its code."""

import copy
import io
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dctn
from scipy.stats import binom, norm
from torch import nn

from bench.experiment import registry
from bench.machine import devices
from bench.models.classifier import Classifier, Head, Passes, find_head
from tests import helpers, models
from tests.diffusion import save_tiny_ddpm
from tests.helpers import MODELS, cli, refusal, run

IMAGES, LABELS = models.toy_data(12)


def smooth_network():
    layers = [nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh()]
    for inputs, outputs in ((3, 4), (4, 5), (5, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.Tanh()]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 10))
    for layer in network:
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.uniform_(-0.5, 0.5)
    network(IMAGES)  # sets the statistics
    return network.eval().requires_grad_(False)


def as_model(network):
    return Classifier(network, find_head(network, IMAGES[:2]), Passes())


def training(model, images, labels):
    return SimpleNamespace(
        features=model.features(images), labels=labels, images_at=images.__getitem__, progress=lambda steps, _: steps
    )


def defended(name, network, train=(IMAGES, LABELS)):
    defense, model = registry.DEFENSES.build(name), as_model(network)
    state = defense.fit(model, training(model, *train))
    return defense.wrap(model, state), state


def seen_by_model(name, images):
    return registry.DEFENSES.build(name).wrap(nn.Identity(), {})(images)


@pytest.mark.parametrize(("channels", "quality"), [(3, 75), (1, 75), (3, 20)])
def test_jpeg_is_pillows(channels, quality):
    pixels = F.interpolate(255 * torch.rand(3, channels, 8, 6), (30, 21), mode="bilinear").byte()
    for image, result in zip(pixels, seen_by_model(f"jpeg@quality={quality}", pixels / 255), strict=True):
        file = io.BytesIO()
        Image.fromarray(image.permute(1, 2, 0).squeeze().numpy()).save(file, "jpeg", quality=quality)
        expected = np.atleast_3d(np.asarray(Image.open(file))).transpose(2, 0, 1)
        assert np.abs(255 * result.numpy() - expected).max() < 1.01 < np.abs(image.numpy() - 1.0 * expected).max()


def test_jpeg_rounds_each_cosine_to_its_step_in_the_files_table():
    pixels, file = torch.randint(60, 200, (1, 1, 8, 8)), io.BytesIO()
    Image.new("L", (8, 8)).save(file, "jpeg", quality=30)
    steps = np.reshape(Image.open(file).quantization[0], (8, 8))
    cosines = dctn(pixels[0, 0].numpy() - 128.0, norm="ortho")
    result = dctn(255 * seen_by_model("jpeg@quality=30", pixels / 255)[0, 0].numpy() - 128, norm="ortho")
    assert np.median(np.abs(result - (cosines / steps).round() * steps)) < 0.5 < np.median(np.abs(result - cosines))


def test_bit_depth_gives_the_nearest_of_eight_levels():
    images, levels = torch.rand(5, 3, 4, 4), torch.linspace(0, 1, 8)
    assert torch.allclose(seen_by_model("bit-depth", images), levels[(images[..., None] - levels).abs().argmin(-1)])


def test_resize_pad_draws_every_size_and_offset_that_interpolate_and_pad_give():
    image = torch.rand(1, 3, 32, 32)
    allowed = {
        F.pad(F.interpolate(image, side), (left, 32 - side - left, top, 32 - side - top)).numpy().tobytes()
        for side in range(29, 33)
        for top, left in itertools.product(range(33 - side), repeat=2)
    }
    drawn = seen_by_model("resize-pad", image.expand(1000, -1, -1, -1))
    assert {each.numpy().tobytes() for each in drawn} == allowed


def test_noise_is_right_as_often_as_a_majority_of_gaussian_draws():
    network = models.linear(classes=2).requires_grad_(False)
    image, direction = models.toy_data(1, classes=2)[0], network[1].weight[1] - network[1].weight[0]
    logits = network(image)[0]
    one_draw = norm.cdf(float((logits[1] - logits[0]) / (0.4 * direction.norm())))
    votes = defended("noise@sigma=0.4@draws=5", network)[0](image.expand(8000, -1, -1, -1))
    assert 0.2 < one_draw < 0.8
    assert float(votes.argmax(1).float().mean()) == pytest.approx(binom.sf(2, 5, one_draw), abs=0.02)


def test_ig_defense_is_the_papers_rule():
    network, train = smooth_network(), models.toy_data(200)
    module, state = defended("ig-defense", network, train)
    features, head, masks = network[:-1], network[-1], torch.zeros(10, 72)
    for label in range(10):
        activity = features(train[0][train[1] == label]).abs().mean(0)
        for unit in sorted(range(72), key=lambda unit: -abs(head.weight[label, unit]) * activity[unit])[:7]:
            masks[label, unit] = 1
    with devices.seeded(0):
        guess = (100 * network(IMAGES + 4 / 255 * torch.randn_like(IMAGES))).softmax(1)
    with devices.seeded(0):
        assert torch.allclose(module(IMAGES), head(features(IMAGES) * (guess @ masks)), atol=1e-5)
    assert state["k"] == 7


def test_dent_is_a_network_for_each_image_trained_by_adamod():
    network = smooth_network()
    copies = [copy.deepcopy(network).double() for _ in IMAGES]
    norms = [layer for each in copies for layer in each if isinstance(layer, nn.BatchNorm2d)]
    parameters = [parameter.requires_grad_() for layer in norms for parameter in layer.parameters()]
    moments = [[0, 0, 0] for _ in parameters]

    def predict():
        return torch.cat([each(image[None].double()) for each, image in zip(copies, IMAGES, strict=True)])

    for t in range(1, 7):
        p = predict().softmax(1)
        loss = -(p * (p + 1e-5).log()).sum(1).mean() + (p.mean(0) * (p.mean(0) + 1e-5).log()).sum()
        for parameter, g, moment in zip(parameters, torch.autograd.grad(loss, parameters), moments, strict=True):
            moment[:2] = 0.99 * moment[0] + 0.01 * g, 0.999 * moment[1] + 0.001 * g * g
            rate = 0.006 * (1 - 0.999**t) ** 0.5 / (1 - 0.99**t) / (moment[1].sqrt() + 1e-8)
            moment[2] = 0.6 * moment[2] + 0.4 * rate
            parameter.data -= torch.minimum(rate, moment[2]) * moment[0]
    module, expected = defended("dent@batch=12", network)[0], predict().float()
    assert torch.allclose(module(IMAGES), expected, atol=1e-4)
    assert (expected - network(IMAGES)).abs().max() > 0.01
    assert torch.equal(module(torch.cat([1 - IMAGES, IMAGES]))[12:], module(IMAGES))  # it resets for each batch


def test_soap_is_eleven_separate_runs():
    network = nn.Sequential(nn.Flatten(), nn.Linear(256, 16), nn.Tanh(), nn.Linear(16, 10)).double()
    images, step = torch.rand(4, 1, 16, 16).double(), 4 / 255

    def loss(x):
        crop = F.interpolate(x[..., 1:15, 1:15].flip(3), 16, mode="bilinear")
        return F.mse_loss(network(x), network(crop))

    defense = registry.DEFENSES.build("soap").wrap(Classifier(network, Head("3"), Passes()), {})
    for image, result in zip(images[:, None], defense(images), strict=True):
        ends = []
        for budget in range(11):
            delta = torch.zeros_like(image)
            for _ in range(5):
                gradient = torch.autograd.grad(loss(image + delta.requires_grad_()), delta)[0]
                delta = (delta.detach() - step * gradient.sign()).clamp(-budget * step, budget * step)
                delta = (image + delta).clamp(0, 1) - image
            ends.append(image + delta)
        assert torch.allclose(result, network(min(ends, key=loss))[0])
        assert not torch.allclose(result, network(image)[0])


def test_aid_trains_and_purifies_as_a_plain_loop_does():
    network, (images, labels), radius = smooth_network(), models.toy_data(300), 8 / 255
    with devices.seeded(0):
        module, state = defended("aid", network, (images, labels))

    def read(x):
        return torch.cat([network[:3](x).mean((2, 3)), network[:6](x).mean((2, 3))], 1)

    def climb(score, x, step):
        delta = torch.zeros_like(x)
        for _ in range(10):
            gradient = torch.autograd.grad(score(x + delta.requires_grad_()).sum(), delta)[0]
            delta = (delta.detach() + step * gradient.sign()).clamp(-radius, radius)
        return delta

    with devices.seeded(0):
        batches = torch.randperm(300).split(128)
        centre, scale = read(images[batches[0]]).mean(0), read(images[batches[0]]).std(0, correction=0)
        mlp = nn.Sequential(nn.Linear(7, 128), nn.ReLU(), nn.Linear(128, 1))
        optimizer = torch.optim.SGD(mlp.parameters(), lr=0.01, momentum=0.9)
        for rows in batches:
            x, y, u = images[rows], labels[rows], torch.rand(len(rows), 1, 1, 1)
            d = climb(lambda x, y=y: F.cross_entropy(network(x), y), x, 1 / 255)
            scores = mlp((read(u * x + (1 - u) * (x + 1.5 * d).clamp(0, 1)) - centre) / scale)
            optimizer.zero_grad()
            F.binary_cross_entropy(scores.sigmoid().flatten(), u.flatten()).backward()
            optimizer.step()
    assert torch.allclose(state["mlp.2.weight"], mlp[2].weight, atol=1e-5)
    expected = network(IMAGES + climb(lambda x: mlp((read(x) - centre) / scale), IMAGES, 2 / 255))
    assert (module(IMAGES) - expected).abs().median() < 1e-4 < 1e-3 < (network(IMAGES) - expected).abs().median()


@pytest.mark.parametrize("steps", [10, 4, 1])
def test_diffpure_and_its_gradient_are_those_of_the_schedulers_own_steps(steps):
    pipeline = save_tiny_ddpm("ddpm")
    scheduler, images = pipeline.scheduler, IMAGES.clone().requires_grad_()
    scheduler.set_timesteps(timesteps=list(range(99, -1, -100 // steps)))
    with devices.seeded(0):
        x = scheduler.add_noise(2 * images - 1, torch.randn_like(images), torch.tensor(99))
        for t in scheduler.timesteps:
            result = scheduler.step(pipeline.unet(x, t).sample, t, x)
            x = result.prev_sample
    expected = (result.pred_original_sample + 1) / 2  # the last step adds no noise
    with devices.seeded(0):
        purified = seen_by_model(f"diffpure@model=ddpm@steps={steps}", images)
    assert torch.allclose(purified, expected, atol=1e-4)
    assert torch.allclose(*(torch.autograd.grad(each.sum(), images)[0] for each in (purified, expected)), atol=1e-3)


def test_diffpure_refuses_other_data_and_notices_new_weights(toy):
    flags = [*toy, "--n", 4, "--attacks", "none", "--defenses"]
    assert "made for images of 3x32x32, and these are 1x6x6" in refusal("run", *flags, "diffpure")
    save_tiny_ddpm("other", side=8)
    assert "made for images of 1x8x8" in refusal("run", *flags, "diffpure@model=other")
    Path("empty").mkdir()
    assert "doesn't load" in refusal("run", *flags, "diffpure@model=empty")
    save_tiny_ddpm("ddpm")
    run(*flags, "diffpure@model=ddpm@steps=1")
    save_tiny_ddpm("ddpm", seed=1)
    assert "afresh" in cli("run", *flags, "diffpure@model=ddpm@steps=1", "--no-tracking").err


@pytest.mark.slow
def test_the_real_diffusion_model_takes_most_of_the_noise_out_of_real_images(shared):
    images = helpers.shared_images("cifar10", 4)[0]
    with torch.no_grad():
        error = (seen_by_model("diffpure@steps=2", images) - images).square().mean().sqrt()
    assert error < 0.06  # the noise at step 100 is 0.17


@pytest.mark.parametrize(
    ("name", "status", "line"),
    [
        ("resize-pad", 0, "ok"),
        ("ig-defense", 0, "ok"),
        ("soap", 0, "ok"),
        ("aid", 0, "ok"),
        ("diffpure@model=ddpm@steps=2", 0, "ok"),
        ("dent", 0, "ok    depends on the batch"),
        ("jpeg", 1, "FAIL  lets gradients flow"),
        ("bit-depth", 1, "FAIL  lets gradients flow"),
        ("noise", 1, "FAIL  lets gradients flow"),
        ("resize-pad+rfi", 0, "ok"),
    ],
)
def test_check_passes_or_names_what_is_true(name, status, line):
    if "ddpm" in name:
        save_tiny_ddpm("ddpm", side=8)
    result = cli("check", name)
    assert (result.status, result.out.count("FAIL"), line in result.out) == (status, status, True), result


def test_a_defence_whose_unit_is_a_batch_is_judged_in_its_own_batches_whatever_the_run(toy):
    flags = [*toy, "--models", f"{MODELS}:convolutional", "--attacks", "none", "--defenses", "dent@batch=40@rate=0.3"]
    run(*flags, "--n", 50, "--batch-size", 7)
    with devices.seeded(0):
        network = models.convolutional().eval().requires_grad_(False)
    images = models.toy_data(1200)[0][:80]
    expected = defended("dent@batch=40@rate=0.3", network)[0](images).argmax(1)[:50]
    assert helpers.samples().prediction.tolist()[50:] == expected.tolist() != network(images[:50]).argmax(1).tolist()


def test_the_survey_names_every_built_in_and_lists_those_that_dont_apply(toy):
    from bench.experiment import suite

    experiment = suite.resolve("survey", {})[0]
    assert [named.label for named in experiment.defenses] == list(registry.DEFENSES.built_in)
    assert (experiment.models[0].label, experiment.threats[0].eps) == ("digits-cnn", "0.15")
    assert suite.resolve("survey", {"models": "nets.py:mine"})[0].threats[0].eps == "8/255"

    Path("toy/train.npz").unlink()
    assert "shows none" in refusal("run", *toy, "--defenses", "dent")
    flags = ["--suite", "survey", *toy, "--n", 10, "--defenses", "jpeg,rfi,dent,diffpure", "--no-audit"]
    assert list(run(*flags)) == ["none", "jpeg"]
    notes = cli("report").out
    assert all(reason in notes for reason in ("rfi: it needs a training", "dent: it adapts BatchNorm", "diffpure: goo"))
    assert cli("verify").status == cli("status").status == 0


def test_sodef_with_too_few_dimensions_is_listed_by_the_survey_and_fails_alone_elsewhere(toy):
    flags = [*toy, "--n", 10, "--defenses", "sodef@dim=4,rfi", "--attacks", "pgd", "--no-audit"]
    assert list(run("--suite", "survey", *flags)) == ["none", "rfi"]
    assert "SODEF needs 9 dimensions" in cli("report").out
    rows = run(*flags, status=1)
    assert (bool(rows["sodef@dim=4"]["failed"]), bool(rows["rfi"]["failed"])) == (True, False)
