"""Decides which attacks each row gets, and the key under which each stage's results are kept."""

from dataclasses import dataclass

from attacks.fast import Fast
from bench import fingerprints
from bench.config import Experiment
from bench.keys import key_of
from bench.plan import BLOCK, Cell, ModelFacts, RowPlan
from bench.session import Session, stages_of

CLEAN = "clean"
HINTS = "attacks.transfer:HighestLoss"
ESCALATION_SQUARE = "attacks.escalation:GrowingSquare"
# A backward pass through a frozen network, in forward passes.
BACKWARD_COST = 1.5


def assign(session: Session, facts: ModelFacts, rows: list[RowPlan], surviving: dict[str, float]) -> None:
    """Fills in the cells of one model's rows. `surviving` maps a norm and eps to the share that may resist attack."""
    ready = [row for row in rows if row.defended]
    for row in ready:
        peers = [peer for peer in ready if peer.threat == row.threat]
        base = peers[0]
        if base.defense != 0:
            continue
        builder = _Builder(session.experiment, facts, row, base, surviving.get(row.threat.model_dump_json(), 1))
        adaptive = _adaptive_attacks(row, has_surrogate=hasattr(session.defenses[row.defense], "surrogate"))
        smaller = [
            other
            for other in ready
            if (other.defense, other.defended, other.threat.norm) == (row.defense, row.defended, row.threat.norm)
            and other.threat.radius < row.threat.radius
        ]
        clean = builder.clean()
        row.columns = {CLEAN: [clean]}
        for label, source in _attacks(session.experiment, peers, adaptive).items():
            sources, after = [source], clean.key
            if type(next(iter(stages_of(source).values()))) is Fast:
                if row.traits.hides_gradients:
                    sources = [*adaptive, source, ESCALATION_SQUARE]
                if smaller:
                    after = smaller[-1].columns[label][-1].key  # what fell at a smaller eps needs no second search
            row.columns[label] = builder.chain(sources, after)
            row.inherited[label] = [other.columns[label][-1].key for other in smaller if label in other.columns]
        if any(cell.uses_hints for cell in row.cells()):
            row.hints = builder.hints()


def _adaptive_attacks(row: RowPlan, has_surrogate: bool) -> list[str]:
    wanted = {"eot": row.traits.randomized, "bpda": has_surrogate or (row.traits.lacks_gradients and row.defense != 0)}
    return [name for name, needed in wanted.items() if needed]


def _attacks(experiment: Experiment, peers: list[RowPlan], adaptive: list[str]) -> dict[str, str]:
    """Label -> source. Where one row needs a stronger attack, all get it: else the comparison would be unfair."""
    attacks = {named.label: named.source for named in experiment.attacks}
    if not attacks:
        return {}
    added = list(adaptive)
    if adaptive or any(peer.traits.hides_gradients for peer in peers):
        added.insert(0, "transfer")
    if peers[0].traits.lacks_gradients and "autoattack" not in attacks:
        added.append("square")
    return attacks | {name: name for name in added}


@dataclass
class _Builder:
    experiment: Experiment
    facts: ModelFacts
    row: RowPlan
    base: RowPlan
    surviving: float

    def clean(self) -> Cell:
        key = key_of(CLEAN, self.row.defended, self.facts.data, self.experiment.seed, self.row.traits.randomized)
        return Cell(key=key, attack=CLEAN, stage=CLEAN, expected_seconds=self._seconds(self.row, None, 1))

    def hints(self) -> Cell:
        ((stage, attack),) = stages_of(HINTS).items()
        seconds = self._seconds(self.base, attack, 1)
        return Cell(key=self._key(self.base, attack, None), attack=HINTS, stage=stage, expected_seconds=seconds)

    def chain(self, sources: list[str], after: str) -> list[Cell]:
        cells = []
        for source in sources:
            for stage, attack in stages_of(source).items():
                wish = getattr(attack, "uses_hints", None)
                uses_hints = wish == "always" or (wish == "defended" and self.row.defense != 0)
                after_and_hints = after, self.hints().key if uses_hints else None
                seconds = self._seconds(self.row, attack, self.surviving)
                key = self._key(self.row, attack, after_and_hints)
                cells.append(
                    Cell(
                        key=key,
                        attack=source,
                        stage=stage,
                        after=after,
                        uses_hints=uses_hints,
                        expected_seconds=seconds,
                    )
                )
                after = key
        return cells

    def _key(self, row: RowPlan, attack: object, inputs: object) -> str:
        traits, experiment = row.traits, self.experiment
        handling = traits.randomized, traits.differentiable, traits.lacks_gradients, "probabilities" in traits.flags
        threat = row.threat.norm, row.threat.radius
        code = fingerprints.of_instance(attack)
        return key_of(
            row.defended, self.facts.data, threat, code, inputs, handling, experiment.seed, experiment.precision
        )

    def _seconds(self, row: RowPlan, attack: object, share: float) -> float:
        if not (row.timing and self.base.timing):
            return 0
        forward, backward = getattr(attack, "cost", (1, 0)) if row.threat.radius else (1, 0)
        # Each call has a fixed cost, which the images of a block share.
        own, base = (
            timing.batched.median_ms * share + timing.single.median_ms / min(self.facts.n, BLOCK)
            for timing in (row.timing, self.base.timing)
        )
        return (forward * own + backward * BACKWARD_COST * base) / 1000
