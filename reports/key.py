from typing import NamedTuple


class RowKey(NamedTuple):
    """What was run, by content and never by name. Seeds are pooled, and rows are paired, on parts of this."""

    data: str
    split: str
    n: int
    model: str
    behaviour: str
    """What the model does on the probe's images, as no hash sees everything. Empty until it is probed."""
    norm: str
    radius: float
    attacks: str
    precision: str
    defense: str
    """Its code and arguments."""
    recipe: str
    """All else that makes the defended model what it is, but for the seed. Empty until it is fitted."""
    seed: int

    @property
    def group(self) -> "RowKey":
        """Equal for rows that may be paired image by image."""
        return self._replace(defense="", recipe="", seed=0)

    @property
    def line(self) -> "RowKey":
        """Equal for the seeds of one defence."""
        return self._replace(seed=0)
