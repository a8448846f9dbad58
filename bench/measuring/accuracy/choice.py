"""Which attacks a row gets: a pure function of its traits, and of what the attacks declare."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

from bench.experiment.attack_plugin import AttackPlugin, Stage
from bench.experiment.declarations import Weakness
from bench.store.notes import Traits


class Candidate(NamedTuple):
    """A row, as far as the choice goes."""

    traits: Traits
    is_baseline: bool = False
    has_surrogate: bool = False
    is_sent_again: bool = False


def choose(
    row: Candidate, peers: Sequence[Candidate], named: Sequence[AttackPlugin], remedies: Mapping[Weakness, AttackPlugin]
) -> dict[str, tuple[Stage, ...]]:
    """Each column's stages. `peers` are all the rows of that model and eps, this one included."""
    if not named:
        return {}
    needed = [remedies[weakness] for weakness in weaknesses(row, peers)]
    adapted = [stage for attack in needed for stage in attack.stages if stage.declared.approach == "adapted-gradients"]
    contained = {stage.identity for attack in named if len(attack.stages) > 1 for stage in attack.stages}
    columns = {}
    for attack in (*named, *(attack for attack in needed if attack.stages[0].identity not in contained)):
        if attack.escalation and row.traits.hides_gradients:
            early = [stage for stage in attack.escalation if stage.declared.approach == "adapted-gradients"]
            late = [stage for stage in attack.escalation if stage not in early]
            early = [] if row.traits.slow else early  # it gets no trial
            columns[attack.label] = (*adapted[:1], *early, *adapted[1:], *attack.stages, *late)
        else:
            columns[attack.label] = attack.stages
    return columns


def weaknesses(row: Candidate, peers: Sequence[Candidate]) -> list[Weakness]:
    present: dict[Weakness, bool] = {
        # Where one row needs a stronger attack, all get it: else the comparison would be unfair.
        "doubtful-gradients": any(peer.traits.hides_gradients or peer.has_surrogate for peer in peers),
        "randomness": row.traits.randomized,
        "missing-gradients": row.has_surrogate or (row.traits.lacks_gradients and not row.is_baseline),
        "baseline-without-gradients": any(peer.is_baseline and peer.traits.lacks_gradients for peer in peers),
        "refusals": row.traits.rejects,
        "resubmission": row.is_sent_again,
    }
    return [weakness for weakness in get_args(Weakness) if present[weakness]]
