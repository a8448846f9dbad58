"""Cheap probes for the ways in which a model can make attacks fail without being robust."""

import torch
from torch import Tensor, nn

from attacks import losses
from attacks.batching import is_out_of_memory
from attacks.faults import spoils_process
from attacks.target import Target
from attacks.threats.criterion import refusal
from bench.errors import InputError
from bench.evaluation.judge import Judge, rounded_otherwise
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.models.torch_modes import Watching
from bench.models.tuning import agreement
from bench.store.notes import Traits
from defenses.none import NoDefense
from reports.analysis.flags import near_chance
from reports.rows import BLOCK

# Raise it when the probes can find something that they missed, so that stored traits are found again.
VERSION = 2
COPIES = 4
WATCHED_CALLS = 4
KERNEL_NOISE = 1e-5
SLOPE_STEP = 1e-4
ROUNDING_MARGIN = 3
MAX_ROUNDING_EFFECT = 0.2


def probe(defended: DefendedModel) -> Traits:
    effort = defended.traits.effort
    probed = slice(effort.preflight_images)
    images = defended.model_and_data.probe[probed]
    labels = defended.model_and_data.probe_labels[probed]
    module = defended.module()
    # Whatever the run's batch size, so that even a run with batches of one learns if they matter.
    model = Target([module], len(images), criterion=defended.criterion)
    memory = defended.traits.memory
    before = defended.passes.forward, defended.passes.backward
    logits = _seeded(model, images)
    forward = defended.passes.forward - before[0]
    backward = defended.passes.backward - before[1]
    _require_shape(defended, logits, len(images))

    flags = ["stateful", "leaking-state"] if memory == "leaks" else ["stateful"] if memory else []
    if not logits.isfinite().all():
        flags.append("non-finite-logits")
    if _are_probabilities(model, logits):
        flags.append("probabilities")
    if defended.declared.randomized or (
        memory != "leaks" and (varies(model, images, logits) or _hides_noise(defended, model, images, logits))
    ):
        flags.append("randomized")
    obeys_seed = "randomized" not in flags or _obeys_seed(defended, model, images)
    # Noise that ignores the seed would hide any effect of the batch.
    if (defended.declared.predicts_in_batches_of or 1) > 1 or (
        obeys_seed and memory != "leaks" and _depends_on_batch(defended, module, images, logits, "randomized" in flags)
    ):
        flags.append("batch-dependent")
    if _is_left_in_train_mode(defended, model, images, flags):
        flags.append("train-mode")
    try:
        flags += _gradient_flags(
            model,
            module,
            images[: effort.repeated_images],
            logits[: effort.repeated_images],
            steady=set(flags) <= {"stateful"},
        )
        differentiable = True
    except Exception as error:
        if is_out_of_memory(error) or spoils_process(error):
            raise
        flags = [*flags, "no-gradients"]
        differentiable = False
    if model.refuses and _cannot_refuse(model, images):
        flags.append("cannot-refuse")
    may_be_idle = not (flags or model.refuses or isinstance(defended.defense, NoDefense))
    if may_be_idle and _changes_nothing(defended, model, images, labels):
        kept = defended.state.get("kept")
        flags += ["no-effect", "keeps-every-direction"] if kept is not None and kept.all() else ["no-effect"]
    return Traits(
        flags=flags,
        differentiable=differentiable,
        forward_passes=forward / len(images),
        backward_passes=backward / len(images),
        obeys_seed=obeys_seed,
        slow=defended.traits.slow,
        probed=len(images),
        correct=int((model.criterion.predictions(logits) == labels).sum()),
        rejects=model.refuses,
        memory=memory,
    )


def _require_shape(defended: DefendedModel, logits: Tensor, count: int) -> None:
    classes = defended.model_and_data.classes
    if logits.shape == (count, classes + 1) and not defended.declared.rejects:
        raise InputError(
            f"it returns {classes + 1} columns for {classes} classes. If the last one refuses an input, "
            "add this line to its class: rejects = True"
        )
    if logits.shape != (count, classes + defended.criterion.extra_columns):
        raise TypeError(f"the defended model returns shape {tuple(logits.shape)}, not (images, classes)")


def _are_probabilities(model: Target, logits: Tensor) -> bool:
    """A detector's last column may hold some of the mass."""
    scores = model.scores(logits)
    excess = scores.sum(1) - 1
    return bool(scores.min() >= 0 and ((excess if model.refuses else excess.abs()) < 1e-4).all())


def _cannot_refuse(model: Target, images: Tensor) -> bool:
    """Whether its last column looks like a flag or a probability, which loses to the logits beside it."""
    outputs = torch.cat([_seeded(model, each) for each in (images, torch.rand_like(images))])
    top = model.scores(outputs).amax(1)
    lead = refusal(outputs)
    as_returned = top + lead.sinh()  # `Refusing` has rescaled it
    return bool(((as_returned - 0.5).abs() < 0.501).all() and top.median() > 1.01 and (lead <= 0).float().mean() > 0.9)


def why_batch_untested(traits: Traits) -> str | None:
    """Why `probe`, which gave these traits, could have missed an effect of the batch."""
    if not traits.obeys_seed:
        return "its noise ignores the seed, and would hide any effect; draw it from torch's global generator"
    if traits.probed < 2:
        return "there is only one test image"
    return None if traits.effort.probes_in_depth else "it is so slow that it was only tried on two images"


def probe_accuracy(defended: DefendedModel) -> Traits:
    """For the undefended model: a first look at its accuracy, and whether it was meant for normalised input."""
    model_and_data = defended.model_and_data
    traits = defended.traits
    judge = Judge(defended.deployed(), defended.draws)
    images, labels = model_and_data.batch(slice(min(model_and_data.n, traits.effort.accuracy_images)))
    correct = int((judge.predict(images, labels) == labels).sum())
    flags = list(traits.flags)
    if correct < 0.8 * len(images):
        mean = images.mean((0, 2, 3), keepdim=True)
        deviation = images.std((0, 2, 3), keepdim=True)
        normalised = int((judge.predict((images - mean) / deviation.clamp_min(1e-6), labels) == labels).sum())
        if normalised - correct >= max(5, 0.15 * len(images)):
            flags.append("expects-normalised-input")
    if near_chance(correct, len(images), model_and_data.classes):
        flags.append("near-chance")
    return traits.model_copy(update={"flags": flags, "probed": len(images), "correct": correct})


def _is_left_in_train_mode(defended: DefendedModel, model: Target, images: Tensor, flags: list[str]) -> bool:
    """Whether that explains a randomness, or an effect of the batch, that nobody declared."""
    declared = {"randomized": defended.declared.randomized, "batch-dependent": defended.declared.predicts_in_batches_of}
    if not any(name in flags and not said for name, said in declared.items()):
        return False
    with (seen := Watching()):
        _seeded(model, images[:2])
    return seen.used_train_mode


def _changes_nothing(defended: DefendedModel, model: Target, points: Tensor, labels: Tensor) -> bool:
    """On clean images, on ever more distant ones across the boundary, and on noise."""
    base = Target([defended.model_and_data.undefended()], len(points))

    def agrees(images: Tensor) -> bool:
        return bool(agreement(model(images), base(images), 1e-4).all())

    if not agrees(points):
        return False
    direction = base.gradient(points, losses.margin, labels)[2].sign()
    trials = [(points + size * direction).clamp(0, 1) for size in (1 / 255, 4 / 255, 16 / 255, 0.3)]
    return all(map(agrees, [*trials, torch.rand_like(points)]))


def varies(model: Target, images: Tensor, logits: Tensor) -> bool:
    """Some of a GPU's kernels round differently in each call. That is no randomness, unless numbers are drawn too."""
    before = devices.generator_states()
    repeats = [model(images) for _ in range(2)]
    tolerance = KERNEL_NOISE if devices.generator_states() == before else 0
    return not all(agreement(repeat, logits, tolerance).all() for repeat in repeats)


def _hides_noise(defended: DefendedModel, model: Target, images: Tensor, logits: Tensor) -> bool:
    """Noise in a hard decision changes the output only for the rare image at its boundary."""
    first = _observe(defended, model, images)
    before = devices.generator_states()
    second = _observe(defended, model, images)
    is_hard = model.refuses or 2 * len(logits.unique()) < logits.numel()
    return (is_hard and devices.generator_states() != before) or not _agree(first, second)


def _obeys_seed(defended: DefendedModel, model: Target, images: Tensor) -> bool:
    effort = defended.traits.effort

    def observe() -> list[Tensor]:
        with devices.seeded(0):
            return _observe(defended, model, images[: effort.repeated_images])

    first = observe()
    return all(_agree(observe(), first) for _ in range(effort.repeats))


class _FirstCalls(list[Tensor]):
    """All the calls of a vote over many draws wouldn't fit in memory."""

    def append(self, call: Tensor) -> None:
        if len(self) < WATCHED_CALLS:
            super().append(call.detach())


def _observe(defended: DefendedModel, model: Target, images: Tensor) -> list[Tensor]:
    """The outputs, and then what the model was handed."""
    with defended.passes.recording(_FirstCalls()) as calls:
        return [model(images), *calls]


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        one.shape == other.shape and agreement(one, other, KERNEL_NOISE).all()
        for one, other in zip(first, second, strict=True)
    )


def _depends_on_batch(
    defended: DefendedModel, module: nn.Module, images: Tensor, logits: Tensor, randomized: bool
) -> bool:
    small = Target([module], len(images))
    full = Target([module], defended.batch_size)
    if _depends_on_company(small, images, logits):
        return True
    if not defended.traits.effort.probes_in_depth:
        return False
    # Some defences adapt only to batches above a certain size, so one of the run's size is tried too.
    size = max(len(images), min(defended.batch_size, defended.model_and_data.n, BLOCK))
    repeated = images[torch.arange(size) % len(images)]
    if randomized:
        return _depends_on_company(full, repeated, _seeded(full, repeated))
    if _depends_on_place(defended, module, images[0]):
        return True
    limit = max(1e-3, ROUNDING_MARGIN * _effect_of_rounding(small, images))
    alone = torch.cat([small(image[None]) for image in images[:4]])
    return any(agreement(other, logits[:4], limit).float().mean() < 0.5 for other in (alone, full(repeated)[:4]))


@torch.no_grad()
def _depends_on_place(defended: DefendedModel, module: nn.Module, image: Tensor) -> bool:
    """Whether the model is first handed something else for each copy of one image, as under noise with a fixed seed.

    The outputs may hide that: the noise may be small, or the output a one-hot.
    """
    with defended.passes.recording() as calls:
        module(torch.stack([image] * COPIES))
    if not calls or len(calls[0]) < COPIES:
        return False
    views = calls[0].detach()
    return int(agreement(views, views[:1].expand_as(views), 1e-5).sum()) == 1


def _depends_on_company(model: Target, images: Tensor, logits: Tensor) -> bool:
    """The same place in a batch of the same size, so that rounding and noise are the same and only the rest differs."""
    others = images.clone()
    others[1::2] = 1 - others[1::2]
    logits = logits[::2]
    changed = _seeded(model, others)[::2]
    if agreement(changed, logits, 1e-5).all():
        return False
    return not agreement(changed, logits, ROUNDING_MARGIN * _effect_of_rounding(model, images)).all()


def _effect_of_rounding(model: Target, images: Tensor) -> float:
    """The most that rounding moves an image's logits, as a share of them. A defence that takes signs amplifies it."""
    logits = _seeded(model, images).nan_to_num()
    moved = torch.stack([_seeded(model, rounded_otherwise(images)).nan_to_num() for _ in range(3)])
    shares = (moved - logits).norm(dim=2) / logits.norm(dim=1).clamp_min(1e-30)
    # A hard output that happens to flip says nothing about the rest.
    return float(shares.masked_fill(shares > MAX_ROUNDING_EFFECT, 0).max())


def _seeded(model: Target, images: Tensor) -> Tensor:
    with devices.seeded(0):
        return model(images)


def _gradient_flags(model: Target, module: nn.Module, images: Tensor, logits: Tensor, steady: bool) -> list[str]:
    logits = model.scores(logits)
    predicted = logits.argmax(1)

    @torch.enable_grad()
    def raw_gradients(images: Tensor, predicted: Tensor) -> tuple[Tensor, ...]:
        # Not through `model`, which hides missing and non-finite gradients from attacks.
        images = images.clone().requires_grad_()
        output = model.scores(module(images.clone()))
        (entropy_slopes,) = torch.autograd.grad(losses.cross_entropy(output, predicted).sum(), output)
        return torch.autograd.grad(losses.margin(output, predicted).sum(), images)[0], entropy_slopes

    slopes, entropy_slopes = model.batcher.map(raw_gradients, images, predicted)
    if not slopes.isfinite().all():
        return ["non-finite-gradients"]
    if _share_flat(slopes) >= 0.25:
        return ["no-gradients"]
    flags = ["saturated-loss"] if _share_flat(entropy_slopes) >= 0.25 else []
    if steady:
        # A true gradient predicts what a tiny step does; one that skips part of the defence doesn't.
        step = (images + SLOPE_STEP * slopes.sign()).clamp(0, 1) - images
        moved = losses.margin(model.class_logits(images + step), predicted) - losses.margin(logits, predicted)
        error = (moved / (slopes * step).flatten(1).sum(1) - 1).abs()
        if (error > 0.5).float().mean() >= 0.25:
            flags.append("misleading-gradients")
    return flags


def _share_flat(gradients: Tensor) -> float:
    return float((~gradients.flatten(1).any(1)).float().mean())
