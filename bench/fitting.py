"""Fits a defence once, on features that are extracted once."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from attacks.base import Context, Threat
from attacks.fast import Fast
from attacks.target import Target
from attacks.transfer import HighestLoss
from bench import devices, fingerprints
from bench.config import ThreatSpec
from bench.data.split import Split
from bench.errors import InputError
from bench.files import write_atomically
from bench.judge import Judge
from bench.keys import key_of
from bench.models.classifier import Classifier, Passes
from bench.plan import BLOCK
from bench.session import Session, needs
from bench.subject import Subject
from defenses.base import Defense, State


@dataclass(frozen=True)
class Fitted:
    state: State
    fingerprint: str
    seconds: float
    """Includes the shared work that it used, whoever did that first."""


def fit_key(session: Session, subject: Subject, defense: Defense, threat: ThreatSpec) -> str:
    train = subject.train if "train" in needs(defense) else None
    return key_of(
        subject.fingerprint,
        fingerprints.of_instance(defense),
        None if train is None else train.fingerprint,
        session.experiment.seed,
        (threat.norm, threat.radius) if "threat" in needs(defense) else None,
    )


def fit(session: Session, subject: Subject, defense: Defense, threat: ThreatSpec) -> Fitted:
    def compute() -> tuple[State, float]:
        # Its own copy, so that a careless defence can't affect the next.
        model = Classifier(copy.deepcopy(subject.network), subject.head, Passes())
        train = TrainingView(session, subject, defense, threat)
        return defense.fit(model, train), train.reused_seconds

    return _cached(session, fit_key(session, subject, defense, threat), compute)[0]


def checked_state(state: object) -> State:
    """A copy that safetensors can save. A defence with nothing to learn may return None."""
    state = {} if state is None else state
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise TypeError("fit must return a dict of tensors")
    return {name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}


def load(path: Path, device: torch.device) -> Fitted | None:
    """None where the file is missing or damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            state, notes = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if fingerprints.of_tensors(state) == notes["fingerprint"]:
            on_device = {name: tensor.to(device) for name, tensor in state.items()}
            return Fitted(on_device, notes["fingerprint"], float(notes["seconds"]))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    return None


def _cached(session: Session, key: str, compute: Callable[[], tuple[State, float]]) -> tuple[Fitted, bool]:
    """The result, and whether it was reused."""
    path = session.store.state_file(key)
    with session.store.lock(f"fit-{key}"):
        if fitted := load(path, session.device):
            return fitted, True
        started = time.perf_counter()
        with devices.seeded(session.experiment.seed):
            state, reused_seconds = compute()
        state = checked_state(state)
        seconds, fingerprint = time.perf_counter() - started + reused_seconds, fingerprints.of_tensors(state)
        write_atomically(path, safetensors.torch.save(state, {"fingerprint": fingerprint, "seconds": str(seconds)}))
        return Fitted({name: tensor.to(session.device) for name, tensor in state.items()}, fingerprint, seconds), False


class TrainingView:
    """What `fit` gets as `train`: see `defenses.base.Train`."""

    def __init__(self, session: Session, subject: Subject, defense: Defense, threat: ThreatSpec) -> None:
        self._session, self._subject, self._needs, self._threat = session, subject, needs(defense), threat
        self.reused_seconds = 0.0

    @cached_property
    def images(self) -> Tensor:
        return self._split.images()

    @cached_property
    def labels(self) -> Tensor:
        return self._split.labels.clone()

    @cached_property
    def features(self) -> Tensor:
        return self._shared(("features",), self._extract)["features"]

    @property
    def threat(self) -> tuple[str, float]:
        self._require("threat")
        return self._threat.norm, self._threat.radius

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        return self._shared((name, fingerprints.of_code(compute)), compute)

    def count_robust(self, candidates: Sequence[nn.Module], rows: Tensor) -> list[int]:
        """One search of the undefended model warm-starts every candidate."""
        subject, threat = self._subject, Threat(*self.threat)
        size, seed = self._session.batch_size(subject), self._session.experiment.seed
        base = Target([Classifier(subject.tuned[0], subject.head, Passes(), subject.tuned[1])], size)
        counts = [0] * len(candidates)
        for block in rows.split(BLOCK):
            images, labels = self._split.images(block).to(subject.device), self.labels[block].to(subject.device)
            hints = HighestLoss().run(base, images, labels, Context(threat, seed, subject.classes))
            for index, candidate in enumerate(candidates):
                target = Target([candidate], size)
                judge = Judge(target)
                right = judge.predict(images, labels) == labels
                if right.any():
                    context = Context(threat, seed, subject.classes, tuple(hints[:, right]))
                    points = Fast().run(target, images[right], labels[right], context)
                    verdicts = judge.assess(points, images[right], labels[right], threat)
                    counts[index] += int((verdicts.predictions == labels[right]).sum())
        return counts

    @property
    def _split(self) -> Split:
        self._require("train")
        if self._subject.train is None:
            raise InputError("it needs a training split, and there is none. Add train.npz")
        return self._subject.train

    def _require(self, need: str) -> None:
        if need not in self._needs:
            raise InputError(f'its `needs` must include "{need}", so that its cached fit depends on that')

    def _shared(self, identity: tuple[str, ...], compute: Callable[[], State]) -> State:
        def timed() -> tuple[State, float]:
            before = self.reused_seconds
            return compute(), self.reused_seconds - before

        key = key_of(identity, self._subject.fingerprint, self._split.fingerprint, self._session.experiment.seed)
        fitted, reused = _cached(self._session, key, timed)
        self.reused_seconds += fitted.seconds * reused
        return fitted.state

    def _extract(self) -> State:
        subject = self._subject
        replicas = [Classifier(subject.network, subject.head, Passes()).features for _ in range(self._session.threads)]
        extract = Target(replicas, self._session.batch_size(subject))
        blocks = torch.arange(len(self._split)).split(BLOCK)
        return {"features": torch.cat([extract(self._split.images(rows).to(subject.device)) for rows in blocks])}
