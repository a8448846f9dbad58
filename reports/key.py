"""The key that says which results are seeds of one defence, and which may be compared."""

from typing import NamedTuple


class RowKey(NamedTuple):
    """What was run, by content and never by name. MLflow's runs are found by a hash of the fields, in this order."""

    data: str
    """A hash of the test set."""
    split: str
    n: int
    model: str
    """A hash of the undefended model's weights and of its test set."""
    behaviour: str
    """A hash of the model's outputs on the probe images, as the weights don't say everything. Empty until probed."""
    norm: str
    radius: float
    attacks: str
    """A hash of the attacks, and of anything else that the run measured."""
    precision: str
    defense: str
    """A hash of the defence's code and arguments."""
    defended_model: str
    """A hash of all else that makes the defended model what it is, but for the seed. Empty until it is fitted."""
    seed: int

    @property
    def group(self) -> "RowKey":
        """The key without the defence and the seed, by which reports group the results that they may compare.

        Results that share it have the same model, images, threat and attacks, and so allow a paired test.
        """
        return self._replace(defense="", defended_model="", seed=0)

    @property
    def without_seed(self) -> "RowKey":
        """The key that all the seeds of one defence share. Tables pool such results in one row."""
        return self._replace(seed=0)
