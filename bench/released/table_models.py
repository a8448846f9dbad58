"""Released names of the data, training, timing and tables that our own code no longer has."""

RENAMED = {
    "bench.data.folders.Arrays": "bench.data.array_files:Arrays",
    "bench.data.folders.IMAGE_SUFFIXES": "bench.data.class_folders:IMAGE_SUFFIXES",
    "bench.planning.timing.measure": "bench.released.models:measure",
    "bench.training.loop.TrainingSet": "bench.released.models:TrainingSet",
    "reports.tables.Column": "bench.released.models:Column",
    "reports.tables.Table": "bench.released.models:Table",
    "reports.tables.notes": "reports.render.notes:notes",
}

MEMBERS = {
    "reports.render.tables.Column.over_seeds": "bench.released.models:over_seeds",
    "reports.render.tables.Column.text": "bench.released.models:text",
    "reports.render.tables.Table.sections": "bench.released.models:sections",
}
