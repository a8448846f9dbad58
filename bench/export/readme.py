"""The README.txt of a bundle, which `export` also prints."""

import shlex
import textwrap

from bench.export.bundle import INDEX_NAME, BundleIndex
from bench.export.needs import Needs
from bench.store.manifest import Manifest
from bench.store.store import RECORD_FOLDERS, Store


def describe_bundle(store: Store, commands: list[Manifest], latest: Manifest, needs: Needs, index: BundleIndex) -> str:
    """The README of a zip from `export` (a bundle), which tells a reviewer how to verify the results in it.

    It also says what the zip holds and leaves out, and how its results were made.

    Args:
        store: The results folder that is exported.
        commands: The stored settings of each `run` command in it, under its first seed.
        latest: The stored settings of the command that began last.
        needs: The files, images and downloads that it takes to verify them.
        index: Where each packed file lies in the zip.
    """
    # Each model's record (`plan`) holds the libraries' versions. The first that can be read will do.
    versions = next((plan.versions for plan in store.plans(latest) if plan), {})
    sections = {
        "Unpack it anywhere, install defense-bench, and in that folder run": [
            "python -m bench report --out .",
            "python -m bench verify --out .    (this runs the code under files/: read it first)",
            "Both take the last experiment. Add --all for every one.",
        ],
        "It holds": _what_is_packed(len(commands), needs, index),
        "It leaves out": _what_is_left_out(commands, needs),
        "The commands, whose records name the author's folders": [
            f"{manifest.command_id}: {shlex.join(manifest.command) or 'not recorded'}" for manifest in commands
        ],
        "The last one ran with": [", ".join(f"{name} {version}" for name, version in versions.items())],
    }
    paragraphs = [f"{title}:\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items()]
    return "\n\n".join(paragraphs) + "\n"


def _what_is_packed(command_count: int, needs: Needs, index: BundleIndex) -> list[str]:
    """The lines of an exported zip's README that tell a reviewer what it holds: results, report, images and code."""
    record_folders = ", ".join(f"{name}/" for name in RECORD_FOLDERS)
    lines = [
        f"The results of {command_count} experiment(s), image by image, with the adversarial images that were kept:",
        f"  store.json, {INDEX_NAME}.json, {record_folders}",
        "report/report.html: the last experiment's tables and plots, which are also beside it.",
    ]
    for test_hash, split in needs.test_images.items():
        place = index.images[test_hash]
        lines.append(f"{place}: the {len(split):,} clean images that were attacked, with their labels.")
    for place in dict.fromkeys(index.training.values()):  # models may share one file
        lines.append(f"{place}: training images, for a defence that must be fitted again.")
    for file in sorted(needs.files):  # the user's code and weights
        line = index.places[str(file)]
        if file.is_symlink():
            line += f": a copy of {file.resolve()}, which it links to."
        lines.append(line)
    return lines


def _what_is_left_out(commands: list[Manifest], needs: Needs) -> list[str]:
    """The lines of an exported zip's README that tell a reviewer what it lacks, and why.

    `commands` has one experiment of each `run` command.
    """
    lines = [f"{name}: published. `verify` needs it downloaded or installed." for name in sorted(needs.published)]
    lines += [f"{file}: it may hold a secret." for file in sorted(needs.secrets)]
    for command_id, causes in needs.problems.items():
        lines.append(f"What it takes to verify experiment {command_id}: {'; '.join(dict.fromkeys(causes))}.")
    for manifest in commands:
        if not manifest.experiment.evidence:
            lines.append(f"The adversarial images of experiment {manifest.command_id}: it ran with --no-evidence.")
    lines.append("The rest of the data sets, the cached training features, and MLflow's database, which `ui` rebuilds.")
    return lines
