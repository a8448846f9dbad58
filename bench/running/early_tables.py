"""Prints a long run's table as soon as the first block has its cheap columns, and again once it is whole."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.errors import say
from bench.store.manifest import BLOCK, Manifest
from bench.store.store import Store
from bench.views import selection, status
from reports.render import formats

# With less than this left, the finished table comes soon enough.
MIN_SECONDS_LEFT = 600


@dataclass
class EarlyTables:
    store: Store
    seeds: Sequence[Manifest]
    _shown: int = 0

    def update(self, plans: Sequence[selection.Plans], workers: int) -> bool:
        """Returns whether it printed one."""
        if self._shown == 2:
            return False
        reached = sum(status.finished_images(self.store, self.seeds, plans, cheap) > 0 for cheap in (True, False))
        if reached <= self._shown:
            return False
        self._shown, seconds = reached, 0.0
        for manifest, own in zip(self.seeds, plans, strict=True):
            seconds += status.time_remaining(self.store, manifest, status.survey(self.store, manifest, own), workers)
        if seconds < MIN_SECONDS_LEFT:
            return False
        say(formats.terminal(selection.load(self.store, [self.seeds], plans=plans, so_far=True)))
        text = f"That is the table so far. The rest takes about {status.duration(seconds)}, and its audit."
        if any(facts.n > BLOCK for facts in self.seeds[0].models):
            text += " `report --so-far` shows it as it sharpens."
        if any(named.source == "autoattack" for named in self.seeds[0].experiment.attacks):
            text += " For verdicts far sooner, run the same command with: --attacks fast,transfer"
        say(text)
        return True
