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
    model_and_data = contest.draft(device="cpu").loader[0]
    calls = []
    model_and_data.network.register_forward_pre_hook(lambda *_: calls.append(1))
    with emulated_gpu() as gpu, devices.arithmetic(), devices.seeded(0):
        model = model_and_data.network.cuda()
        images, labels = (part.cuda() for part in model_and_data.batch(slice(200 if name == "fast" else 8)))
        # Two classes give FAB one target.
        context = Context(Threat(norm, eps), 0, model_and_data.classes if name == "fast" else 2)
        gpu.synchronisations = 0
        # Without the further rounds of `fast`: each doubles its counts, and one image decides whether another follows.
        benchmark.pedantic(ATTACKS[name].run, (Target([model], 500, misleading=True), images, labels, context))
        waits = gpu.synchronisations
        figures = {"calls": len(calls)}
        if name == "fast":  # its phases wait as often when they are short, so fewer calls would raise a ratio
            figures["waits"] = waits
        else:
            figures["waits_per_call"] = waits / len(calls)
            library = AutoAttack(model, norm=norm, eps=eps, seed=0, device="cuda")
            library.square.n_queries = QUERIES
            library.fab.n_target_classes = 1
            peer = getattr(library, name)
            peer.seed = 0
            gpu.synchronisations = 0
            peer.perturb(images, labels)
            figures["wait_ratio"] = waits / gpu.synchronisations
    gate(**figures)
