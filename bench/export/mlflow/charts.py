"""The charts that the link opens on. MLflow's own are three across, which cuts each title to "accuracy…"."""

import json

VIEW = "defense-bench"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
BARS = ("accuracy/worst", "cost/overhead", "accuracy/clean", "change/points")
COLUMNS = [
    "metrics.`accuracy/worst`",
    "tags.`verdict`",
    "params.`eps`",
    "params.`attacks`",
    "metrics.`cost/overhead`",
    "tags.`flags`",
]
MIN_HEIGHT = 360
HEIGHT_PER_RUN = 26
MAX_HEIGHT = 3000


def view(runs: int) -> str:
    """The value of `VIEW_TAG`, for an experiment with that many runs."""
    axes = {"xaxis": {"key": "cost/overhead", "type": "METRIC"}, "yaxis": {"key": "accuracy/worst", "type": "METRIC"}}
    charts: list[dict[str, object]] = [{"uuid": "points", "type": "SCATTER", "metricSectionId": "tradeoff", **axes}]
    charts += [{"uuid": key, "type": "BAR", "metricSectionId": "bars", "metricKey": key} for key in BARS]
    height = min(max(MIN_HEIGHT, HEIGHT_PER_RUN * runs + 190), MAX_HEIGHT)
    sections = [
        {"uuid": "tradeoff", "name": "Worst case against cost", "columns": 1, "cardHeight": 420},
        {"uuid": "bars", "name": "Each run", "columns": 2, "cardHeight": height},
    ]
    return json.dumps(
        {
            "orderByKey": "attributes.start_time",
            "orderByAsc": True,
            "selectedColumns": COLUMNS,
            "runsHiddenMode": "SHOW_ALL",
            "isAccordionReordered": True,
            "compareRunCharts": [chart | {"runsCountToCompare": max(runs, 10), "deleted": False} for chart in charts],
            "compareRunSections": [section | {"display": True, "isReordered": True} for section in sections],
        }
    )
