"""The charts that the link opens on. MLflow's own show every metric, under titles that it cuts to "accuracy…"."""

import json
from collections.abc import Mapping

VIEW = "defense-bench"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
BARS = {
    "accuracy/worst": "Worst case (%)",
    "accuracy/clean": "Clean (%)",
    "change/points": "Gain (points)",
    "cost/overhead": "Overhead (x)",
    "cost/latency_ms": "Time (ms per image)",
}
MIN_HEIGHT, HEIGHT_PER_RUN, MAX_HEIGHT = 320, 18, 2000


def view(runs: int) -> str:
    """The value of `VIEW_TAG`, for an experiment with that many runs."""
    common = {"metricSectionId": VIEW, "runsCountToCompare": max(runs, 10), "isGenerated": False, "deleted": False}
    axes = {"xaxis": {"key": "cost/overhead", "type": "METRIC"}, "yaxis": {"key": "accuracy/worst", "type": "METRIC"}}
    bars = [{"uuid": key, "type": "BAR", "metricKey": key, "displayName": title} for key, title in BARS.items()]
    charts: list[Mapping[str, object]] = [bars[0], {"uuid": "tradeoff", "type": "SCATTER", **axes}, *bars[1:]]
    section = {"uuid": VIEW, "name": "Does it help, and what does it cost?", "display": True, "isReordered": True}
    height = min(max(MIN_HEIGHT, HEIGHT_PER_RUN * runs + 100), MAX_HEIGHT)
    return json.dumps(
        {
            "orderByKey": "attributes.start_time",
            "orderByAsc": True,
            "runsHiddenMode": "SHOW_ALL",
            "isAccordionReordered": True,
            "compareRunCharts": [{**common, **chart} for chart in charts],
            "compareRunSections": [section | {"columns": 2, "cardHeight": height}],
        }
    )
