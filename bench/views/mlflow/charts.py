"""The charts that the link opens on. MLflow's own are three across, which cuts each title to "accuracy…"."""

import json

VIEW = "defense-bench"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
BARS = ("accuracy/worst", "cost/overhead", "accuracy/clean", "change/points")
MIN_HEIGHT, HEIGHT_PER_RUN, MAX_HEIGHT = 290, 18, 2000


def view(runs: int) -> str:
    """The value of `VIEW_TAG`, for an experiment with that many runs."""
    axes = {"xaxis": {"key": "cost/overhead", "type": "METRIC"}, "yaxis": {"key": "accuracy/worst", "type": "METRIC"}}
    charts: list[dict[str, object]] = [{"uuid": "points", "type": "SCATTER", "metricSectionId": "tradeoff", **axes}]
    charts += [{"uuid": key, "type": "BAR", "metricSectionId": "bars", "metricKey": key} for key in BARS]
    height = min(max(MIN_HEIGHT, HEIGHT_PER_RUN * runs + 100), MAX_HEIGHT)
    sections = [
        {"uuid": "tradeoff", "name": "Worst case against cost", "columns": 1, "cardHeight": MIN_HEIGHT},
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
