import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import bench
from bench.config import suite
from bench.data import class_names
from bench.errors import InputError
from bench.models.loaders.text_tower import TextTower
from bench.models.model_loader import ModelLoader
from defenses.clipure import CliPure
from defenses.ttc import Ttc
from tests import helpers
from tests.helpers import cli, photograph, refusal, run
from tests.image_text import NAMES, library_logits

pytestmark = pytest.mark.slow
SIGLIP = "google/siglip-base-patch16-224"
PROMPTS = [f"a photo of a {name}." for name in NAMES]


def load(name, **flags):
    """The zero-shot model `name` with its data, as `run` would load it under these flags."""
    experiment, _ = suite.resolve(None, {"models": f"zero-shot:{name}", "data": "cifar10"} | flags)
    return ModelLoader(experiment, torch.device("cpu"))[0]


def write_arrays(side=12, count=40):
    """Writes smooth random pictures as both splits of the folder cifar10, and returns them."""
    coarse = np.random.default_rng(0).integers(30, 220, (count, 3, 3, 3), np.uint8)
    pictures = [Image.fromarray(grid).resize((side, side), Image.Resampling.BILINEAR) for grid in coarse]
    Path("cifar10").mkdir(exist_ok=True)
    for split in ("test", "train"):
        np.savez(f"cifar10/{split}.npz", images=np.stack(pictures), labels=np.arange(count) % 10)
    return pictures


@pytest.mark.parametrize("side", [16, 12, 40])
def test_a_tiny_clip_gives_the_librarys_logits_for_the_same_pixels(tiny_clip, side):
    write_arrays(side)
    model_and_data = load(tiny_clip)
    # As floats, or the library would round what it has resized.
    theirs = library_logits(tiny_clip, list(255 * model_and_data.test.images()), PROMPTS)
    ours = model_and_data.network(model_and_data.test.images())
    assert model_and_data.test.shape == (3, side, side)
    assert (ours - theirs).abs().max() < 1e-3
    assert theirs.std(0).min() > 1e-3, "the logits must depend on the image, or their agreement shows nothing"
    assert torch.equal(ours.argmax(1), theirs.argmax(1))


@pytest.mark.parametrize(
    ("sizes", "shape", "tolerance"), [([(30, 20), (25, 40)], (3, 16, 16), 1e-3), ([(20, 20)], (3, 20, 20), 0.3)]
)
def test_folders_name_the_classes_and_only_mixed_sizes_are_resized_outside_the_model(
    tiny_clip, sizes, shape, tolerance
):
    for place, name in enumerate(["ship", "cat", "dog"]):
        photograph(f"pets/test/{name}/1.jpg", sizes[place % len(sizes)], place)
    model_and_data = load(tiny_clip, data="pets")
    pictures = [Image.open(f"pets/test/{name}/1.jpg") for name in ("cat", "dog", "ship")]
    theirs = library_logits(tiny_clip, pictures, [f"a photo of a {name}." for name in ("cat", "dog", "ship")])
    assert model_and_data.test.shape == shape
    assert model_and_data.class_names == {0: "cat", 1: "dog", 2: "ship"}
    assert model_and_data.test.labels.tolist() == [0, 1, 2]
    assert (model_and_data.network(model_and_data.test.images()) - theirs).abs().max() < tolerance
    Path("names.txt").write_text("ship\nbird\ndog\ncat\n")
    assert load(tiny_clip, data="pets", classes="names.txt").test.labels.tolist() == [3, 2, 0]


def test_prompts_are_averaged_embedded_once_and_part_of_the_identity(tiny_clip, monkeypatch):
    write_arrays()
    photos = load(tiny_clip, prompt=None)
    drawings = load(tiny_clip, prompt="a drawing of {}")
    both = load(tiny_clip, prompt=["a photo of a {}.", "a drawing of {}"])
    summed = photos.network.head.weight + drawings.network.head.weight
    assert torch.allclose(F.normalize(summed), F.normalize(both.network.head.weight), atol=1e-5)
    Path("names.txt").write_text("\n".join(reversed(NAMES)))
    other_order = load(tiny_clip, classes="names.txt")
    assert len({model.fingerprint for model in (photos, drawings, both, other_order)}) == 4
    monkeypatch.setattr(TextTower, "_encode", lambda *_: pytest.fail("the text tower ran again"))
    Path("names.txt").write_bytes(("\ufeff" + " \r\n".join(NAMES) + "\r\n\r\n").encode())
    assert load(shutil.copytree(tiny_clip, "moved"), classes="names.txt").fingerprint == photos.fingerprint
    assert not any("text" in name for name, _ in photos.network.named_parameters())


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--data", "other"], "Give --classes FILE"),
        (["--prompt", "a photo"], "needs {}"),
        (["--classes", "twice.txt"], "2 classes are named 'cat'"),
        (["--classes", "missing.txt"], "No file"),
        (["--classes", "two.txt"], "the model's classes are 0 to 1"),
        (["--models", f"{helpers.MODELS}:linear", "--prompt", "a {}"], "this run has none"),
        (["--models", "hf:clip", "--dataset", "cifar10"], "use zero-shot:clip"),
    ],
)
def test_what_a_zero_shot_model_cannot_classify_is_refused_with_advice(tiny_clip, flags, advice):
    write_arrays()
    shutil.copytree("cifar10", "other")
    Path("clip").symlink_to(tiny_clip)
    Path("twice.txt").write_text("cat\nCat\n")
    Path("two.txt").write_text("cat\ndog\n")
    assert advice in refusal("run", "--no-tracking", "--models", "zero-shot:clip", "--data", "cifar10", *flags)


def test_imagenets_classes_all_have_words_of_their_own():
    words = class_names.words_by_label("imagenet", {}, 1000)
    assert words[1] == "goldfish"
    assert len({word.lower() for word in words.values()}) == 1000


@pytest.mark.parametrize("tau", [0.001, "median", 10])
def test_ttc_agrees_with_a_direct_transcription(tiny_clip, tau):
    write_arrays()
    model_and_data = load(tiny_clip)
    phi = model_and_data.network.encoder
    images = model_and_data.test.images()
    eps = 4 / 255
    torch.manual_seed(1)
    starts = (2 * torch.rand_like(images) - 1) * eps
    ratios = (phi(images + starts) - phi(images)).norm(dim=1) / phi(images).norm(dim=1)
    tau = float(ratios.quantile(0.5)) if tau == "median" else tau
    expected = []
    for x, delta, ratio in zip(images.split(1), starts.split(1), ratios, strict=True):
        deltas = [delta]
        for _ in range(2):
            slope = torch.func.grad(lambda d, x=x: ((phi(x + d) - phi(x)) ** 2).sum())(deltas[-1])
            deltas.append((x + (deltas[-1] + slope.sign() / 255).clamp(-eps, eps)).clamp(0, 1) - x)
        mean = sum(np.exp(2 * i) * step for i, step in enumerate(deltas)) / sum(np.exp(2 * i) for i in range(3))
        expected.append(model_and_data.network(x + (mean if ratio < tau else delta)))
    torch.manual_seed(1)
    with torch.no_grad():
        ours = Ttc(tau=tau).wrap(model_and_data.undefended(), {})(images)
    assert torch.allclose(ours, torch.cat(expected), atol=2e-3)
    assert not torch.allclose(ours, model_and_data.network(images), atol=2e-3)


@pytest.mark.parametrize("steps", [3, 10])
def test_clipure_agrees_with_a_direct_transcription(tiny_clip, steps):
    write_arrays()
    model_and_data = load(tiny_clip, prompt=["a photo of a {}.", "a drawing of {}"])
    defense = CliPure(steps)
    model = model_and_data.undefended()
    images = model_and_data.test.images()
    blank = model.embed_text(["a photo of a .", "a drawing of "]).mean(0).double()
    expected = []
    for u in F.normalize(model_and_data.network.encoder(images)).double():
        for _ in range(steps):
            slope = torch.func.grad(lambda v: torch.cosine_similarity(v, blank, 0))(u)
            u = F.normalize(u + 30 * slope / slope.norm(), dim=0)
        expected.append(model.head(u.float()))
    assert torch.allclose(defense.wrap(model, defense.fit(model, None))(images), torch.stack(expected), atol=5e-3)


def test_defences_run_on_a_zero_shot_model_and_its_bundle_verifies_without_the_names(tiny_clip):
    for split in ("test", "train"):
        for place, picture in enumerate(write_arrays(count=12)):
            Path(f"pets/{split}/{NAMES[place % 3]}").mkdir(parents=True, exist_ok=True)
            picture.save(f"pets/{split}/{NAMES[place % 3]}/{place}.png")
    shutil.copytree(tiny_clip, "clip")
    flags = ["--models", "zero-shot:clip", "--data", "pets", "--attacks", "pgd@steps=3", "--eps", 0.2]
    flags += ["--no-audit", "--no-timing"]
    rows = run(*flags, "--defenses", "rfi,sodef,ttc,clipure,jpeg+clipure")
    assert [len(row["correct"]) for row in rows.values()] == [3] * 6
    assert "misleading-gradients" in rows["clipure"]["flags"] or "no-gradients" in rows["clipure"]["flags"]
    assert cli("export", "bundle.zip").status == 0
    shutil.unpack_archive("bundle.zip", "unpacked")
    for folder in ("pets", "clip"):
        shutil.rmtree(folder)
    assert cli("verify", "--trust-code", "--out", "unpacked").status == 0


def test_evaluate_takes_a_zero_shot_model_by_name(tiny_clip):
    pictures = write_arrays(16)
    labels = library_logits(tiny_clip, pictures, PROMPTS).argmax(1)
    settings = {"attacks": [], "timing": False}
    table = bench.evaluate(f"zero-shot:{tiny_clip}", np.stack(pictures), labels, classes=NAMES, **settings)
    assert table.clean[0] == 100
    with pytest.raises(InputError, match="names of the classes"):
        bench.evaluate(f"zero-shot:{tiny_clip}", np.stack(pictures), labels, **settings)


@pytest.mark.first
@pytest.mark.parametrize("dataset", ["cifar10", "photographs"])
def test_siglip_predicts_as_in_its_own_library(shared, dataset):
    if dataset == "cifar10":
        model_and_data = load(SIGLIP, data=str(shared / "data/cifar10"))
        pictures = list(255 * model_and_data.test.images(slice(10)))
    else:  # in folders that are named in words, as ImageNet's 1,000 prompts would take minutes
        words = class_names.words_by_label("imagenet", {}, 1000)
        wnids = class_names.wnids()
        for folder in sorted((shared / "data/imagenet/val").glob("n*"))[:60:10]:
            shutil.copytree(folder, f"photos/val/{words[wnids[folder.name]]}")
        model_and_data = load(SIGLIP, data="photos")
        pictures = [Image.open(f"photos/val/{path}").convert("RGB") for path in model_and_data.test.files.paths]
    theirs = library_logits(SIGLIP, pictures, [f"a photo of a {name}." for name in model_and_data.class_names.values()])
    with torch.no_grad():
        ours = model_and_data.network(model_and_data.test.images(slice(len(pictures))))
    assert model_and_data.is_expensive
    assert torch.equal(ours.argmax(1), theirs.argmax(1))
    assert (ours.argmax(1) == model_and_data.test.labels[: len(pictures)]).float().mean() > 0.7
