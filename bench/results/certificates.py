"""Reads what a defence's `certify` proves, and holds it against what the attacks found."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bench.results.radii import smallest_radii
from bench.results.stored import StoredModel
from bench.store.cell_folder import Block
from bench.store.plan import CLEAN
from reports.constants import REFUSED
from reports.further import FurtherFigure
from reports.result import Result

_COLUMN = "certified"
_TITLE = "Certified"
_NOTE = (
    "Certified: the images that are proven right at this eps, each at the confidence shown. "
    "The true robust accuracy lies between that and the worst case."
)


def add_certificates(stored: StoredModel) -> None:
    """If any of a model's defences gives certificates, adds the certified accuracy to the results for the tables.

    Every result gets that column. It stays empty for a defence that certifies nothing, or hasn't finished.
    """
    if not any(_COLUMN in planned.other_cells for planned, _ in stored.pairs):
        return
    for planned, result in stored.pairs:
        # It comes first among the extra columns, to stand beside the accuracy under all attacks.
        result.further.figures = {_COLUMN: FurtherFigure(_TITLE, None)} | result.further.figures
        cell = planned.other_cells.get(_COLUMN)  # the planned work of certifying, if this defence has any
        block = stored.read_or_mark_missing((planned, result), cell, _COLUMN) if cell else None
        # The certificates are checked against the clean predictions, and each image's shortest adversarial example.
        if block and CLEAN in result.accuracy.predictions:
            _add_certificate(result, block, smallest_radii(stored, planned))


def _add_certificate(
    result: Result, block: Block, broken_at: NDArray[np.float64], false_alarms: float = 1e-3, rounding: float = 1e-4
) -> None:
    """Adds the certified accuracy to a result, after checking the certificates against the attacks' examples.

    An example inside a certified radius refutes that certificate. If more are refuted than the proof's own error rate
    `alpha` explains, the result shows an error in place of the figure.

    Args:
        result: The result to add to.
        block: The certificates: each image's certified class and radius.
        broken_at: For each image, the length of the shortest adversarial example that was found.
        false_alarms: How often a sound proof may be called false.
        rounding: The share of its radius by which an example must lie inside a certificate to refute it.
    """
    alpha = float(str(block.findings["alpha"]))
    certified_radii = block.values[result.setup.norm]
    is_claimed = (block.predictions == block.labels) & (certified_radii > 0)
    # An image that a detector refuses when clean counts as broken at distance 0, but no attack has broken it.
    is_accepted = result.accuracy.predictions[CLEAN] != REFUSED
    claims = int(is_claimed.sum())
    refuted = int(np.sum(is_claimed & is_accepted & (broken_at < (1 - rounding) * certified_radii)))
    # The proof may err with chance alpha, and so may each answer of a defence that votes: one for each of the
    # attacker's `tries`.
    error_chance = min(1, alpha * (1 + (result.setup.tries or 1)))
    # bdtrc is the binomial tail: the chance that a sound proof has this many refuted, or more.
    if refuted and special.bdtrc(refuted - 1, claims, error_chance) < false_alarms:
        result.observed_flags.append("false-certificate")
        result.failed[_COLUMN] = (
            f"{refuted} of its {claims} certified images were broken inside their radius, where its "
            f"certificate_alpha of {alpha:g} explains about {error_chance * claims:.1f}. The proof is wrong"
        )
        return
    radius = result.setup.radius
    # An image counts if its certificate reaches this eps, and no attack has broken it within that.
    proven = is_claimed & (certified_radii >= radius) & (broken_at > radius)
    confidence = f" at {100 * (1 - alpha):.10g}%" if alpha else ""
    result.further.certified = proven
    result.further.certified_confidence = 1 - alpha
    result.further.figures[_COLUMN] = FurtherFigure(
        _TITLE, 100 * float(proven.mean()), suffix=confidence, note=_NOTE, per_image=proven
    )
