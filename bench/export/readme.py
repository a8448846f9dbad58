"""The README.txt of a bundle, which `export` also prints."""

import shlex
import textwrap

from bench.export.anonymity import Anonymiser
from bench.export.bundle import BundleIndex
from bench.export.needs import Needs
from bench.store.manifest import Manifest
from bench.store.store import Store


def describe_bundle(staged: Store, needs: Needs, index: BundleIndex, anonymiser: Anonymiser) -> str:
    """Tells a reviewer how to verify a bundle, what it holds and leaves out, and how its results were made.

    Args:
        staged: The bundle's records.
        needs: What it takes to verify them, under the author's own paths.
        index: Where each packed file lies.
        anonymiser: Renames those paths.
    """
    commands = [seeds[0] for seeds in staged.commands()]
    versions = next((plan.versions for plan in staged.plans(staged.latest()) if plan), {})
    sections = {
        # Python would run a package called bench in the working folder.
        "Unpack it into a new folder called bundle, and install defense-bench. Stay outside that folder, and run": [
            "python -m bench report --out bundle",
            "python -m bench verify --out bundle",
            "Both take the last experiment, or with --all every one. Neither runs the code under files/ unasked.",
            "Once you have read that code, answer yes or add --trust-code, and `verify` checks the predictions too.",
            "With --attack it also attacks some of the images that are called robust.",
        ],
        "It holds": _what_is_packed(len(commands), needs, index),
        "It leaves out": [anonymiser.prose(line) for line in _what_is_left_out(commands, needs)],
        "The commands, with the author's folders renamed": [
            f"{manifest.command_id}: {shlex.join(manifest.command) or 'not recorded'}" for manifest in commands
        ],
        "The last one ran with": [", ".join(f"{name} {version}" for name, version in versions.items())],
    }
    paragraphs = [f"{title}:\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items()]
    return "\n\n".join(paragraphs) + "\n"


def _what_is_packed(command_count: int, needs: Needs, index: BundleIndex) -> list[str]:
    """The lines that list the results, the report, the images and the author's files."""
    lines = [
        f"The results of {command_count} experiment(s), image by image, with the adversarial images that were kept:",
        "  store.json, bundle.json, tried.json, experiments/, cells/, fitted/, probes/",
        "report/report.html: the last experiment's tables and plots, which are also beside it.",
    ]
    for test_hash, split in needs.test_images.items():
        place = index.images[test_hash]
        lines.append(f"{place}: the {len(split):,} clean images that were attacked, with their labels.")
    lines += [f"{place}: a sample of the corrupted images." for place in index.corrupted.values()]
    for place in dict.fromkeys(index.training.values()):  # models may share one file
        lines.append(f"{place}: training images, for a defence that must be fitted again.")
    return lines + [place for place in index.checksums if place.startswith("files/")]


def _what_is_left_out(commands: list[Manifest], needs: Needs) -> list[str]:
    """The lines that say what the bundle lacks, and why. `commands` has one experiment of each `run` command."""
    lines = [f"{name}: published. `verify` needs it downloaded or installed." for name in sorted(needs.published)]
    lines += [f"{file}: it may hold a secret." for file in sorted(needs.private_files)]
    if needs.variables:
        lines.append(f"The environment variables that its code reads: {', '.join(sorted(needs.variables))}.")
    for command_id, causes in needs.problems.items():
        lines.append(f"What it takes to verify experiment {command_id}: {'; '.join(dict.fromkeys(causes))}.")
    for manifest in commands:
        if not manifest.experiment.evidence:
            lines.append(f"The adversarial images of experiment {manifest.command_id}: it ran with --no-evidence.")
    lines.append("Other experiments, the rest of the data sets, and MLflow's database, which `ui` rebuilds.")
    return lines
