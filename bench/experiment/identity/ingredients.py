"""Everything that a result depends on, and the keys that follow from it."""

from typing import Self

from pydantic import BaseModel, Field

from bench.experiment.identity.keys import key_of

JUDGED_IN_PLACE = "it depends on the batch, and each example is now judged alone, in its clean image's place"
REMEMBERS = "it remembers earlier calls, and an attack's queries now leave no trace on it"


class Ingredients(BaseModel):
    """What makes a defended classifier the one it is. A cause comes before what it changes in turn."""

    redone: str = Field(default="", description="it was named in --redo")
    weights: str = Field(description="the model's weights changed")
    model: str = Field(description="the model's code, or a value that it holds, changed")
    data: str = Field(description="the test data changed")
    seed: int = Field(description="the seed changed")
    """It reaches the classifier only through `state` and `wrapped`. So equal fits share all that needs no attack."""
    baseline: str = Field(default="", description="the undefended model's results are new")
    defense_code: str = Field(description="the defence's code changed")
    defense: str = Field(description="an argument of the defence, or a value that it holds, changed")
    train: str = Field(default="", description="the training data changed")
    fitted_for: str = Field(default="", description="the threat model that it is fitted for changed")
    state: str = Field(default="", description="its fit came out differently")
    wrapped: str = Field(default="", description="what `wrap` builds changed")

    @property
    def fit_key(self) -> str:
        return key_of("fit", self.model_dump(exclude={"state", "wrapped"}))

    @property
    def seedless_fit_key(self) -> str:
        """For a fit that draws no random number."""
        return self.model_copy(update={"seed": 0}).fit_key

    @property
    def key(self) -> str:
        """Classifiers that share it differ only in what the probe sees. An equal fit serves every eps."""
        return key_of("classifier", self.model_dump(exclude={"train", "fitted_for"}) | {"seed": 0})

    def recipe(self, files_read: dict[str, str]) -> str:
        """Equal for the seeds of a defence that draws random numbers as it is fitted or built."""
        return key_of("recipe", self.seedless_fit_key, sorted(files_read.values()))

    def change_since(self, earlier: Self) -> str | None:
        """The first difference, in words."""
        for name, field in type(self).model_fields.items():
            if getattr(self, name) != getattr(earlier, name):
                return field.description
        return None


class Conditions(BaseModel):
    """How a classifier is attacked and judged."""

    threat: tuple[str, float]
    precision: str
    batch_size: int | None
    """Only for a classifier whose output depends on the batch."""
    handling: tuple[bool, bool, bool, bool]
    """What the preflight found that changes how it is called."""
    seed: int = 0
    replayable: bool = False
    """For a classifier whose output depends on the batch: whether each example was judged alone among clean images."""
    remembers: bool = False
    tries: int | None = None
    """Only for a random classifier."""

    def changes_since(self, earlier: Self) -> list[str]:
        changes = {
            "--tries changed": self.tries != earlier.tries,
            "eps or the norm changed": self.threat != earlier.threat,
            "the seed changed": self.seed != earlier.seed,
            "the precision changed": self.precision != earlier.precision,
            "the batch size changed, and its output depends on the batch": self.batch_size != earlier.batch_size,
            "the preflight found it changed": self.handling != earlier.handling,
            JUDGED_IN_PLACE: self.replayable > earlier.replayable,
        }
        return [text for text, changed in changes.items() if changed]

    def clean_key(self, classifier: str) -> str:
        randomized = self.handling[0]
        draws = [self.seed] if randomized and self.seed else []
        further = [True] if self.replayable else []
        later = self.model_dump(include={"remembers", "tries"}, exclude_defaults=True)
        return key_of("clean", classifier, self.batch_size, self.handling, *draws, *further, *filter(None, [later]))

    def attack_key(self, classifier: str, attack: str, after: str | None, hints: str | None) -> str:
        """`after` and `hints` are the keys of the cells that the attack starts from."""
        # Without what is at its default, so that a new condition leaves the other keys as they are.
        return key_of("attack", classifier, self.model_dump(exclude_defaults=True), attack, after, hints)
