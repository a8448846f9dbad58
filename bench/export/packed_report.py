"""The tables, plots and page in a bundle: made for `export`, and made again for `verify` to compare."""

from importlib import metadata

from bench.export.bundle import BundleIndex
from bench.package import __version__
from bench.results import report_folder, selection
from bench.store.store import Store

TEXT_VERSIONS = ("defense-bench", "scipy")
"""What decides a report's tables. Its pictures depend on all the `versions`."""


def versions() -> dict[str, str]:
    """The versions of what makes a report, which decide its bytes."""
    return {"defense-bench": __version__} | {name: metadata.version(name) for name in ("scipy", "matplotlib", "pillow")}


def render(store: Store, index: BundleIndex) -> dict[str, bytes]:
    """The files of a bundle's report, by name. Any experiments that a reviewer has added play no part in it."""
    (seeds,) = store.chosen_commands(index.reported)
    tried = selection.values_tried(store, only=index.experiments)
    return report_folder.render(store, seeds[0], selection.load(store, [seeds], with_examples=True, tried=tried))
