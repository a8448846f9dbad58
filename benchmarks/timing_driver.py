"""Times defences and attacks on request, in whichever source tree is on the import path. timing.py starts it.

The same file drives the working tree and the reference commit, so it may use only the supported names of docs/api.md.
Each line of stdin is a JSON request, and is answered by one line of stdout.
"""

import copy
import json
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import bench
from defenses.base import Defense, Hook, State

SCHEDULER_COUNTERS = Path("/proc/thread-self/schedstat")


def busy_clock() -> float:
    """Seconds on a clock that other processes don't advance: CPU time, and on Linux also the time spent asleep.

    CPU time alone would miss code that sleeps, or that waits for a GPU. So where the kernel counts how long this thread
    has queued for a core, the clock is the wall clock less that.
    """
    if not SCHEDULER_COUNTERS.exists():
        return time.process_time()
    while True:
        queued = _seconds_queued()
        now = time.perf_counter()
        if _seconds_queued() == queued:  # otherwise the thread lost its core between the readings
            return now - queued


def _seconds_queued() -> float:
    """How long this thread has waited for a core, by Linux's counters. Timings subtract it, to ignore other load."""
    _running, queued_nanoseconds, _time_slices = SCHEDULER_COUNTERS.read_text().split()
    return int(queued_nanoseconds) / 1e9


class PlainModel(nn.Module):
    """A sequential network that ends in a linear layer, as the `defenses.base.Model` that a defence is given."""

    def __init__(self, network: nn.Sequential) -> None:
        """Gives a network that ends in a linear layer the parts that defences use: its backbone, head and layers.

        It stands in for a real run's wrapper, which may differ between the two commits that are timed.
        """
        super().__init__()
        self.network = network
        self.backbone = network[:-1]
        self.head = network[-1]
        self.layers = dict(network.named_modules())

    def forward(self, images: Tensor) -> Tensor:
        """The undefended network's logits, for the defence that is being timed to call."""
        return self.network(images)

    def features(self, images: Tensor) -> Tensor:
        """The input of the last linear layer, for defences that work on features."""
        return self.backbone(images)

    embedding = features

    @contextmanager
    def hooked(self, hooks: Mapping[str, Hook]) -> Iterator[None]:
        """A context in which a defence can read or change activations, by a hook for each named layer.

        A hook gets the layer's input and output. What it returns, unless None, replaces the output.
        """
        with ExitStack() as handles:
            for name, hook in hooks.items():
                handle = self.layers[name].register_forward_hook(
                    # The default argument binds this layer's hook, not the loop's last.
                    lambda _layer, inputs, output, hook=hook: hook(inputs[0], output)
                )
                handles.enter_context(handle)
            yield


class PlainTrain:
    """Training images in memory, as the `defenses.base.Train` that a defence is fitted on. It caches no fit's work."""

    def __init__(self, model: PlainModel, images: Tensor, labels: Tensor, eps: float) -> None:
        """Holds the training data that a defence is fitted on when it is timed, in place of a real run's class.

        The features are extracted here, so that no fit's time includes them. Some defences tune themselves to `eps`.
        """
        self.images = images
        self.labels = labels
        self.image_shape = tuple(images.shape[1:])
        self.device = model.head.weight.device
        self.threat = ("Linf", eps)
        self.features = model.features(images.to(self.device))

    def images_at(self, rows: Tensor) -> Tensor:
        """The training images with the indices `rows`, on the model's device, for a defence to fit on."""
        return self.images[rows].to(self.device)

    def feature_batches(self) -> Iterator[Tensor]:
        """The features of all training images, for a defence that fits on them in batches. Here one batch holds all."""
        yield self.features

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        """Calls `compute` every time, where a real run would cache it, so that a timed fit does all its work.

        Defences use this for results that several of them need. `name` would be the cache's key.
        """
        return compute()

    def progress(self, steps: Sequence[Any], name: str, shortening: int = 20) -> Sequence[Any]:
        """Cuts a defence's training loop to the first twentieth of its `steps`, for a benchmark of the fit's speed.

        The fit is then quick to time, and a change in its number of steps still shows. A real run would show a progress
        bar called `name` here.
        """
        return steps[: max(1, len(steps) // shortening)]

    def count_robust(self, candidates: Sequence[nn.Module], rows: Tensor) -> list[int]:
        """Answers 0 for each candidate when a defence that is being timed asks how many images resist attack.

        The `candidates` are its variants, among which it chooses. A real run would attack them here. That attack is
        timed separately, so it is left out of the fit's time.
        """
        return [0] * len(candidates)


class Workload:
    """The model and images that work is timed on. Each `time_` method does one kind of work and returns its seconds.

    Args:
        file: A pickle of the "network", the "test" and "train" pairs of images and labels, and "eps".
        device: Where the model runs.
    """

    def __init__(self, file: Path, device: str) -> None:
        """Loads the network, images and eps from `file`, so that two commits are timed on the very same ones."""
        saved = torch.load(file, weights_only=False)
        self._device = torch.device(device)
        self._network = saved["network"].eval().requires_grad_(False).to(device)
        self._images, self._labels = saved["test"]
        self._train_pair = saved["train"]
        self._eps = saved["eps"]
        self._model = PlainModel(self._network).eval()
        self._states: dict[str, State] = {}  # what each defence's `fit` returned, so that it is fitted only once

    def time_fit(self, defense_class: str) -> float:
        """The seconds that it takes to fit the defence at "module:Class", to compare with another commit's."""
        defense: Defense = pkgutil.resolve_name(defense_class)()
        return self._seconds_per_call(partial(defense.fit, self._model, self._train))

    def time_prediction(self, defense_class: str, n: int) -> float:
        """The seconds that the defence at "module:Class" takes to classify n images, to compare with another commit's.

        The first call also fits the defence, and that fit isn't timed.
        """
        defense: Defense = pkgutil.resolve_name(defense_class)()
        if defense_class not in self._states:
            self._states[defense_class] = defense.fit(self._model, self._train)
        # A defence that adapts may change its model, so each gets its own.
        model = copy.deepcopy(self._model)
        defended = defense.wrap(model, self._states[defense_class]).to(self._device).eval()
        images = self._images[:n].to(self._device)
        with torch.no_grad():
            return self._seconds_per_call(partial(defended, images))

    def time_run(self, n: int, **options: Any) -> float:
        """The seconds that a whole `bench.evaluate` takes on n images, to compare with another commit's.

        That is this project's Python entry point. `options` are passed on to it, and nothing is cached. Raises if the
        attack failed.
        """
        started = busy_clock()
        table = bench.evaluate(
            self._network, self._images[:n], self._labels[:n], eps=self._eps, device=self._device, **options
        )
        seconds = busy_clock() - started
        # An attack that raises leaves its column of the table empty, and would look fast.
        attack_name = options["attacks"]
        if attack_name != "none" and (attack_name not in table or table[attack_name].isna().any()):
            raise RuntimeError(f"{attack_name} failed:\n{table.to_string()}")
        return seconds

    @cached_property
    def _train(self) -> PlainTrain:
        """The training data that defences are fitted on. Its features are extracted once, outside any fit's time."""
        return PlainTrain(self._model, *self._train_pair, self._eps)

    def _seconds_per_call(self, call: Callable[[], object], min_seconds: float = 0.05) -> float:
        """The mean time of `call`, which is repeated until `min_seconds` have passed, as short times are noisy."""
        torch.manual_seed(0)  # so that a random defence does the same work in the two commits that are compared
        calls = 0
        started = busy_clock()  # leaves out the time that other processes take
        while True:
            call()
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # a GPU returns before it is done
            calls += 1
            seconds = busy_clock() - started
            if seconds >= min_seconds:
                return seconds / calls


def main() -> None:
    """Serves a parent process that compares two commits' speed, by timing work in one commit's source tree.

    Each line of stdin names a method of `Workload` in JSON. The reply on stdout holds its seconds, or its traceback.
    """
    tree, workload_file, device = sys.argv[1:]
    # An installed copy of the project could shadow the tree's, and the wrong commit would be timed.
    if not Path(bench.__file__).resolve().is_relative_to(Path(tree).resolve()):
        sys.exit(f"{bench.__file__} was imported in place of the package in {tree}.")
    # Whatever the timed code prints goes to stderr, so that it can't be taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    workload = Workload(Path(workload_file), device)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = {"seconds": getattr(workload, request["work"])(**request["arguments"])}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
