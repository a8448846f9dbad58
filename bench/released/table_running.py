"""Released names for running and reading an experiment, and what stands for each."""

RENAMED = {
    "bench.views.results.load": "bench.released.running:load_rows",
}
