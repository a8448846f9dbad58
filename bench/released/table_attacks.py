"""The released names in `attacks` that have changed, in the form of `table_0_2`."""

RENAMED = {
    "attacks.heats.Track": "attacks.search.runs:MarginAscent",
    "attacks.search.HEAT_PIXELS": "attacks.search.schedule:MAX_BATCH_PIXELS",
    "attacks.search.LADDER": "bench.released.attacks:LADDER",
    "attacks.search.MOMENTUM": "attacks.search.runs:MOMENTUM",
    "attacks.search.Rung": "bench.released.attacks:Rung",
    "attacks.search.TOP": "attacks.search.schedule:LAST",
    "attacks.search.climb": "attacks.search.runs:climb",
}

MEMBERS = {
    "attacks.audit.ascent.Climber.logits": "bench.released.attacks:logits",
    "attacks.audit.ascent.Climber.scores": "bench.released.attacks:scores",
    "attacks.search.runs.Runs.leaders": "attacks.search.runs:Runs.best_per_pair",
    "attacks.search.schedule.Search.rungs": "bench.released.attacks:rungs",
}
