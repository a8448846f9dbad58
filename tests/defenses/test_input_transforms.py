import io
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dctn
from scipy.stats import binom, norm

from defenses.tte import Tte
from tests import models
from tests.defenses.building import defended, seen_by_model


def test_tte_averages_five_views_and_their_mirror_images():
    image = torch.zeros(1, 1, 12, 12)
    image[0, 0, 5, 4] = 10
    averaged = Tte().wrap(torch.nn.Identity(), {})(image)[0, 0]
    places = [(5, 4), (1, 0), (1, 8), (9, 0), (9, 8)]
    mirrored = [(y, 11 - x) for y, x in places]
    assert averaged.nonzero().tolist() == sorted(map(list, places + mirrored))
    assert averaged.max() == 1


@pytest.mark.parametrize(("channels", "quality"), [(3, 75), (1, 75), (3, 20)])
def test_jpeg_is_pillows(channels, quality):
    pixels = F.interpolate(255 * torch.rand(3, channels, 8, 6), (30, 21), mode="bilinear").byte()
    for image, result in zip(pixels, seen_by_model(f"jpeg@quality={quality}", pixels / 255), strict=True):
        file = io.BytesIO()
        Image.fromarray(image.permute(1, 2, 0).squeeze().numpy()).save(file, "jpeg", quality=quality)
        expected = np.atleast_3d(np.asarray(Image.open(file))).transpose(2, 0, 1)
        assert np.abs(255 * result.numpy() - expected).max() < 1.01
        assert np.abs(image.numpy() - expected.astype(float)).max() > 1.01  # so the compression shows


def test_jpeg_rounds_each_cosine_to_its_step_in_the_files_table():
    pixels = torch.randint(60, 200, (1, 1, 8, 8))
    file = io.BytesIO()
    Image.new("L", (8, 8)).save(file, "jpeg", quality=30)
    steps = np.reshape(Image.open(file).quantization[0], (8, 8))
    cosines = dctn(pixels[0, 0].numpy() - 128.0, norm="ortho")
    result = dctn(255 * seen_by_model("jpeg@quality=30", pixels / 255)[0, 0].numpy() - 128, norm="ortho")
    quantised = (cosines / steps).round() * steps
    assert np.median(np.abs(result - quantised)) < 0.5
    assert np.median(np.abs(result - cosines)) > 0.5


def test_bit_depth_gives_the_nearest_of_eight_levels():
    images = torch.rand(5, 3, 4, 4)
    levels = torch.linspace(0, 1, 8)
    nearest = (images[..., None] - levels).abs().argmin(-1)
    assert torch.allclose(seen_by_model("bit-depth", images), levels[nearest])


def test_resize_pad_draws_every_size_and_offset_that_interpolate_and_pad_give():
    image = torch.rand(1, 3, 32, 32)
    allowed = {
        F.pad(F.interpolate(image, side), (left, 32 - side - left, top, 32 - side - top), value=0.5).numpy().tobytes()
        for side in range(29, 33)
        for top, left in itertools.product(range(33 - side), repeat=2)
    }
    drawn = seen_by_model("resize-pad", image.expand(1000, -1, -1, -1))
    assert {result.numpy().tobytes() for result in drawn} == allowed


def test_noise_is_right_as_often_as_a_majority_of_gaussian_draws():
    network = models.linear(classes=2).requires_grad_(False)
    image, _ = models.toy_data(1, classes=2)
    direction = network[1].weight[1] - network[1].weight[0]
    logits = network(image)[0]
    one_draw = norm.cdf(float((logits[1] - logits[0]) / (0.4 * direction.norm())))
    module, _ = defended("noise@sigma=0.4@draws=5", network)
    votes = module(image.expand(8000, -1, -1, -1))
    assert 0.2 < one_draw < 0.8
    assert float(votes.argmax(1).float().mean()) == pytest.approx(binom.sf(2, 5, one_draw), abs=0.02)
