"""Each defence beside a plain loop that was written from its description, on the tiny CLIP."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from bench.config.experiment import DEFAULT_PROMPT, ModelSpec
from bench.data.split import Split
from bench.models.classifier import Classifier, Head, Passes
from bench.models.loaders.zero_shot import ZeroShot
from defenses.mta import Mta
from defenses.r_tpt import RTpt
from defenses.views import random_views
from tests.image_text import NAMES

IMAGES = F.interpolate(torch.rand(3, 3, 4, 4, generator=torch.Generator().manual_seed(0)), size=16, mode="bilinear")


@pytest.fixture
def model(tiny_clip):
    network = ZeroShot(str(tiny_clip))
    spec = ModelSpec(label="tiny", source="", dataset="cifar10", prompts=(DEFAULT_PROMPT,))
    network.name_classes(spec, Split(IMAGES, torch.zeros(3).long()))
    return Classifier(network.requires_grad_(False), Head("head"), Passes())


def logits_and_embeddings(defense, model):
    """The defence's logits, and each image's embeddings under the crops that it drew."""
    defended = defense.wrap(model, {})
    torch.manual_seed(0)
    with torch.no_grad():
        logits = defended(IMAGES)
    torch.manual_seed(0)
    return logits, [model.features(views) for views in random_views(IMAGES, 64)]


def test_mta_equals_a_plain_loop(model):
    logits, embeddings = logits_and_embeddings(Mta(), model)
    for found, f in zip(logits, embeddings, strict=True):
        h2 = torch.stack([(f - each).square().sum(1).sort().values[1:19].mean() / 2 for each in f])
        probabilities = model.head(f).softmax(1)
        affinity = probabilities @ probabilities.T
        mode = f[0]
        y = torch.full((64,), 1 / 64)
        for _ in range(5):
            k = torch.exp(-(f - mode).square().sum(1) / (2 * h2))
            for _ in range(5):
                y = ((k + 4 * affinity @ y) / 0.2).softmax(0)
            for _ in range(5):
                k = torch.exp(-(f - mode).square().sum(1) / (2 * h2))
                mode = F.normalize((k * y) @ f, dim=0)
        assert torch.allclose(found, model.head(mode), atol=2e-3)
        assert not torch.allclose(found, model.head(f[0]), atol=2e-2)


def test_r_tpt_equals_a_plain_loop_with_the_librarys_adamw(model, tiny_clip):
    logits, embeddings = logits_and_embeddings(RTpt(), model)
    clip = transformers.CLIPModel.from_pretrained(tiny_clip).requires_grad_(False)
    prompts = [f"a photo of a {name}." for name in NAMES]
    tokens = transformers.AutoTokenizer.from_pretrained(tiny_clip)(prompts, padding=True, return_tensors="pt")
    table = clip.text_model.embeddings.token_embedding

    def logits_of(f, context):
        def with_context(layer, inputs, embedded):
            embedded[:, 1:5] = context

        with table.register_forward_hook(with_context):
            text = clip.text_projection(clip.text_model(tokens.input_ids, tokens.attention_mask).pooler_output)
        return clip.logit_scale.exp() * f @ F.normalize(text).T

    for found, f in zip(logits, embeddings, strict=True):
        context = table.weight[tokens.input_ids[0, 1:5]].clone().requires_grad_()
        optimiser = torch.optim.AdamW([context], lr=0.005)
        untuned = logits_of(f, context)
        torch.distributions.Categorical(logits=untuned).entropy().sort().values[:6].mean().backward()
        optimiser.step()
        closeness = torch.stack([(f @ each).sort(descending=True).values[1:21].mean() for each in f])
        weights = (closeness / 0.01).softmax(0)
        assert torch.allclose(found, weights @ logits_of(f, context), atol=1e-3)
        assert not torch.allclose(found, weights @ untuned, atol=1e-2)


def test_a_view_is_a_crop_of_the_image_and_half_are_mirrored():
    ramp = torch.linspace(0, 1, 16).expand(1, 1, 16, 16)
    first, *crops = random_views(ramp, 401)[0, :, 0]
    assert torch.equal(first, ramp[0, 0])
    widths = torch.stack([crop[0, -1] - crop[0, 0] for crop in crops])
    assert 0.4 < (widths < 0).float().mean() < 0.6
    assert 0.2 < widths.abs().min() < 0.35
    assert widths.abs().max() > 0.99


@pytest.mark.parametrize("defense", [Mta(views=40), RTpt(views=40)], ids=["mta", "r-tpt"])
def test_attacks_get_a_gradient(defense, model):
    images = IMAGES.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(defense.wrap(model, {})(images)[:, 0].sum(), images)
    assert gradient.isfinite().all()
    assert gradient.flatten(1).any(1).all()
