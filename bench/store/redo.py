"""`--redo`. Nothing is deleted: what is redone gets a new generation, and so new keys."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from bench.config import registry
from bench.config.experiment import Experiment, Named
from bench.config.hashing.keys import key_of
from bench.errors import InputError, unknown
from bench.store.cache import Cache
from bench.store.notes import Token

TIMING = "timing"


@dataclass(frozen=True)
class Redo:
    timing: bool = False
    defenses: frozenset[str] = frozenset()
    attacks: frozenset[str] = frozenset()
    """These two are labels."""
    generation: str = ""
    """Where it may be carried out several times, as by a requeued job, and must count once."""

    @classmethod
    def parse(cls, texts: list[str], experiment: Experiment) -> "Redo":
        """Each text is a comma list. A defence or an attack goes by its label, or as `run` takes it."""
        names = [name.strip() for text in texts for name in text.split(",") if name.strip()]
        defenses = set()
        attacks = set()
        for name in names:
            found_defenses = _labels(name, registry.DEFENSES, experiment.defenses)
            found_attacks = _labels(name, registry.ATTACKS, experiment.attacks)
            if not (found_defenses or found_attacks or name.lower() == TIMING):
                labels = [named.label for named in (*experiment.defenses, *experiment.attacks)]
                raise unknown("--redo part", name, [TIMING, *labels])
            defenses |= found_defenses
            attacks |= found_attacks
        return cls(TIMING in map(str.lower, names), frozenset(defenses), frozenset(attacks))

    @property
    def after_first_seed(self) -> "Redo":
        """A new generation serves every seed. A timing is kept for each fit."""
        return Redo(self.timing)

    def __bool__(self) -> bool:
        return self.timing or bool(self.defenses or self.attacks)


def generation(cache: Cache, model: str, plugin: str) -> str:
    """Empty until that defence or attack stage is first redone on that model."""
    token = cache.load(_name(model, plugin), Token)
    return token.value if token else ""


def renew(cache: Cache, model: str, plugin: str, generation: str = "") -> None:
    cache.save(_name(model, plugin), Token(value=generation or uuid.uuid4().hex))


def _name(model: str, plugin: str) -> str:
    return f"notes/{key_of('generation', model, plugin)}"


def _labels(text: str, names: registry.Registry, candidates: tuple[Named, ...]) -> set[str]:
    try:
        source = names.name(text, Path.cwd()).source
    except InputError:
        source = None
    return {named.label for named in candidates if text in (named.label, named.title) or named.source == source}
