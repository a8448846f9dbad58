"""`--redo`. Nothing is deleted: what is redone gets a new generation, a token that gives it new cache keys."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from bench.config import registry
from bench.config.experiment import Experiment, Named
from bench.config.hashing.keys import key_of
from bench.errors import InputError, unknown_name_error
from bench.store.cache import Cache
from bench.store.notes import RedoToken


@dataclass(frozen=True)
class Redo:
    """What `--redo` asks to measure again, whatever is stored."""

    timing: bool = False
    defenses: frozenset[str] = frozenset()
    """The labels of the defences."""
    attacks: frozenset[str] = frozenset()
    """The labels of the attacks."""
    generation: str = ""
    """A fixed token, where the request may be carried out several times, as by a requeued job, and must count once."""

    @classmethod
    def parse(cls, texts: list[str], experiment: Experiment) -> "Redo":
        """Reads the values of `--redo`. Raises InputError for a name that `experiment` doesn't have.

        Each of `texts` is a comma list of `timing`, defences and attacks, by their labels or as `run` takes them.
        """
        names = [name.strip() for name in ",".join(texts).split(",") if name.strip()]
        timing = False
        defenses: set[str] = set()
        attacks: set[str] = set()
        for name in names:
            means_timing = name.lower() == "timing"
            defense_labels = _labels_meant_by(name, registry.DEFENSES, experiment.defenses)
            attack_labels = _labels_meant_by(name, registry.ATTACKS, experiment.attacks)
            if not (means_timing or defense_labels or attack_labels):
                labels = [named.label for named in (*experiment.defenses, *experiment.attacks)]
                raise unknown_name_error("--redo part", name, ["timing", *labels])
            timing |= means_timing
            defenses |= defense_labels
            attacks |= attack_labels
        return cls(timing, frozenset(defenses), frozenset(attacks))

    @property
    def after_first_seed(self) -> "Redo":
        """What is left of `--redo` for a command's later seeds: only timing, as each seed may fit a defence anew.

        Defences and attacks are redone by giving them new cache keys. Those serve every seed, so it is done only once.
        """
        return Redo(timing=self.timing)

    def __bool__(self) -> bool:
        """Whether `--redo` names anything to measure again."""
        return self.timing or bool(self.defenses or self.attacks)


def generation(cache: Cache, model_hash: str, plugin_hash: str) -> str:
    """The token that `--redo` last gave a defence or attack stage on a model. Empty if it was never redone there.

    The token is part of the cache key, so results from before the last `--redo` are no longer found.
    """
    token = cache.load(_token_name(model_hash, plugin_hash), RedoToken)
    return token.value if token else ""


def renew(cache: Cache, model_hash: str, plugin_hash: str, generation: str = "") -> None:
    """Gives a defence or attack stage a new token in its cache keys on one model, so that it is measured again.

    The token is random, unless a Slurm job gives a fixed one, `generation`, so as not to start again if it is requeued.
    """
    cache.save(_token_name(model_hash, plugin_hash), RedoToken(value=generation or uuid.uuid4().hex))


def _token_name(model_hash: str, plugin_hash: str) -> str:
    """The name of the store's record that holds the `--redo` token of one defence or attack stage on one model.

    That token, or generation, is a random part of its cache keys. `--redo` changes it, so old results aren't found.
    """
    return f"notes/{key_of('generation', model_hash, plugin_hash)}"


def _labels_meant_by(text: str, known: registry.Registry, candidates: tuple[Named, ...]) -> set[str]:
    """The labels of the defences or attacks among `candidates` that a user means by `text`.

    The text may be a `label` (the name as first typed), a `title` (the user's own name for it), or any spelling that
    the registry `known` resolves to the same `source`, the text that it is loaded from.
    """
    try:
        source = known.name(text, Path.cwd()).source
    except InputError:
        source = None  # no name that the registry knows, but it may still be a label or a title
    return {named.label for named in candidates if text in (named.label, named.title) or named.source == source}
