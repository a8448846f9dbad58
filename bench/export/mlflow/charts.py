"""The charts that our link to MLflow opens on. MLflow's own are three across, which cuts each title to "accuracy…"."""

import json

VIEW = "defense-bench"
"""The name of our shared view."""
VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
"""The experiment's tag that holds it."""
_BAR_METRICS = ("accuracy/worst", "cost/overhead", "accuracy/clean", "change/points")
_TABLE_COLUMNS = (
    "metrics.`accuracy/worst`",
    "tags.`verdict`",
    "params.`eps`",
    "params.`attacks`",
    "metrics.`cost/overhead`",
    "tags.`flags`",
)


def view(run_count: int) -> str:
    """The JSON of the saved view that our link opens in MLflow's UI, as its default charts are too narrow to read.

    It plots worst-case accuracy against the defence's slowdown, and has bar charts sized for `run_count` runs.
    """
    axes = {"xaxis": {"key": "cost/overhead", "type": "METRIC"}, "yaxis": {"key": "accuracy/worst", "type": "METRIC"}}
    charts: list[dict[str, object]] = [{"uuid": "points", "type": "SCATTER", "metricSectionId": "tradeoff", **axes}]
    charts += [{"uuid": key, "type": "BAR", "metricSectionId": "bars", "metricKey": key} for key in _BAR_METRICS]
    sections = [
        {"uuid": "tradeoff", "name": "Worst case against cost", "columns": 1, "cardHeight": 420},
        {"uuid": "bars", "name": "Each run", "columns": 2, "cardHeight": _bar_chart_height(run_count)},
    ]
    chart_settings = {"runsCountToCompare": max(run_count, 10), "deleted": False}  # MLflow would draw only ten runs
    return json.dumps(
        {
            "orderByKey": "attributes.start_time",
            "orderByAsc": True,
            "selectedColumns": _TABLE_COLUMNS,
            "runsHiddenMode": "SHOW_ALL",
            # This and `isReordered` mark the order as chosen by hand, so that MLflow keeps it.
            "isAccordionReordered": True,
            "compareRunCharts": [chart | chart_settings for chart in charts],
            "compareRunSections": [section | {"display": True, "isReordered": True} for section in sections],
        }
    )


def _bar_chart_height(run_count: int, per_run: int = 26, frame: int = 190, least: int = 360, most: int = 3000) -> int:
    """The height in pixels at which an MLflow bar chart can show every run's name, kept from `least` to `most`.

    `frame` is the room for its title and axis.
    """
    return min(max(least, per_run * run_count + frame), most)
