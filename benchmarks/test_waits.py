"""What decides speed on a GPU, counted on an emulated one: calls of the model, and waits for the device."""

import pytest
from pyautoattack import AutoAttack

from attacks.base import Context, Threat
from attacks.fast import Fast
from attacks.library import ApgdCe, FabTargeted, Square
from attacks.target import Target
from bench.machine import devices
from benchmarks import workload
from benchmarks.emulated_gpu import emulated_gpu

QUERIES = 300
ATTACKS = {"apgd": ApgdCe(), "fab": FabTargeted(), "square": Square(QUERIES), "fast": Fast()}


@pytest.mark.benchmark(group="emulated GPU")
@pytest.mark.parametrize(("norm", "eps"), [("Linf", workload.EPS), ("L2", 3.0)])
@pytest.mark.parametrize("name", ATTACKS)
def test_waits(benchmark, gate, contest, name, norm, eps):
    subject, calls = contest.coordinator(device="cpu").subjects[0], []
    subject.network.register_forward_pre_hook(lambda *_: calls.append(1))
    with emulated_gpu() as gpu, devices.arithmetic(), devices.seeded(0):
        model = subject.network.cuda()
        images, labels = (part.cuda() for part in subject.batch(slice(200 if name == "fast" else 8)))
        # Two classes give FAB one target.
        context, gpu.synchronisations = Context(Threat(norm, eps), 0, subject.classes if name == "fast" else 2), 0
        # Without the further rounds of `fast`: each doubles its counts, and one image decides whether another follows.
        benchmark.pedantic(ATTACKS[name].run, (Target([model], 500, misleading=True), images, labels, context))
        waits, figures = gpu.synchronisations, {"calls": len(calls)}
        if name == "fast":  # its phases wait as often when they are short, so fewer calls would raise a ratio
            figures["waits"] = waits
        else:
            figures["waits_per_call"] = waits / len(calls)
            library = AutoAttack(model, norm=norm, eps=eps, seed=0, device="cuda")
            library.square.n_queries, library.fab.n_target_classes = QUERIES, 1
            peer = getattr(library, name)
            peer.seed, gpu.synchronisations = 0, 0
            peer.perturb(images, labels)
            figures["wait_ratio"] = waits / gpu.synchronisations
    gate(**figures)
