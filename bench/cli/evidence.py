"""The commands that use stored adversarial examples: `export`, `verify`, `explain` and `report --format examples`.

Each imports PyTorch only once it has found the results, so that a mistake is refused without waiting for it.
"""

from functools import cache
from pathlib import Path
from typing import Any

from bench.cli.output import Output
from bench.config.hashing.keys import key_of
from bench.errors import InputError
from bench.machine.files import scratch_for, write_atomically
from bench.store.manifest import Manifest
from bench.store.store import Store


def export(
    out: Path, bundle: Path, device: str | None, everything: bool, experiment: str | None, allowed: list[str]
) -> Output:
    """The `export` command: zips experiments with the models and images that a reviewer needs, and says what it packed.

    The exit status is 1 if the last of them can't be verified from the zip.

    Args:
        out: The results folder.
        bundle: The file to write.
        device: Where to load the models, to see which files they read. None chooses one.
        everything: Whether to export every experiment in the folder.
        experiment: The id of the experiment to export, or its start. By default, the last.
        allowed: The values of `--allow`, each a comma list of the scanner's finds.
    """
    store = Store(out)
    commands = store.chosen_commands(experiment, everything)
    if everything:  # the one that began last is shown by default, in the bundle too
        commands.sort(key=lambda seeds: seeds[0].command_id == store.latest().command_id)
    from bench.export import packing  # only now, as it waits for torch
    from bench.machine import devices

    finds = {find.strip() for value in allowed for find in value.split(",")}
    written = packing.write(store, commands, bundle, devices.pick(device or "auto"), finds)
    megabytes = bundle.expanduser().stat().st_size / 1e6
    return Output(f"Wrote {bundle}, {megabytes:,.1f} MB.\n\n{written.readme}", exit_status=int(not written.is_complete))


def write_examples(out: Path, everything: bool, experiment: str | None, trust_code: bool) -> Output:
    """`report --format examples`: saves the adversarial images of each defence and eps as .npz, and returns the paths.

    They can then be viewed, or tried on another defence. `out` is the results folder, and `everything` and `experiment`
    are `--all` and `--experiment`, which select the experiments in it.
    """
    store = Store(out)
    manifests = _chosen_manifests(store, experiment, everything)
    from bench.export import examples, trust  # only now, as it waits for torch

    is_trusted = cache(lambda: trust.is_given(store, manifests, trust_code))
    return Output("".join(f"{path}\n" for path in examples.write(store, manifests, is_trusted)))


def explain(out: Path, experiment: str | None, defense: str, index: int | None, trust_code: bool, **row: Any) -> Output:
    """The `explain` command, on the results folder `out`. An image's picture is saved there.

    `row` has the model, eps and seed that choose among the defence's rows.
    """
    store = Store(out)
    store.chosen_commands(experiment)  # refuses a folder with no results
    from bench.export.results import Results  # only now, as it waits for torch

    explanation = Results.load(out, experiment=experiment, trust_code=trust_code).explain(defense, index, **row)
    if explanation.png is None:
        return Output(f"{explanation.text}\n")
    folder = scratch_for(store.root) if store.read_only else store.root
    picture = folder / "report/explained" / f"{index}-{key_of(explanation.text)[:8]}.png"
    write_atomically(picture, explanation.png)
    return Output(f"{explanation.text}\nThe picture is {picture}.\n")


def verify(
    out: Path,
    device: str | None,
    everything: bool = False,
    experiment: str | None = None,
    trust_code: bool = False,
    attack: bool = False,
) -> Output:
    """The `verify` command: checks every stored figure again, and returns each problem and what it has checked.

    Args:
        out: The results folder, or an unpacked bundle.
        device: Where to run the models. None chooses one.
        everything: Whether to check every experiment in the folder.
        experiment: The id of the experiment to check, or its start. By default, the last.
        trust_code: Whether a bundle's code may run unasked.
        attack: Whether to attack a sample of the robust images too.
    """
    store = Store(out)
    manifests = _chosen_manifests(store, experiment, everything)
    from bench.export import trust  # only now, as it waits for torch
    from bench.export.verification.experiments import verify_all
    from bench.machine import devices

    chosen_device = devices.pick(device or "auto")
    outcome = verify_all(store, manifests, chosen_device, trust.is_given(store, manifests, trust_code), attack)
    if everything:
        unreadable = store.unreadable_experiments()
        outcome.problems += [f"the manifest of experiment {name} can't be read" for name in unreadable]
    if outcome.without_evidence and not (outcome.examples or outcome.problems or attack):
        raise InputError("No adversarial images were kept. Run it in another --out without --no-evidence.")
    return Output(repr(outcome), outcome.exit_status)


def _chosen_manifests(store: Store, experiment: str | None, everything: bool) -> list[Manifest]:
    """The stored settings (manifests) of the experiments that `--experiment` or `--all` asks a command to work on.

    A `run` with several seeds has one for each seed, and all of them are in the list.
    """
    return [manifest for seeds in store.chosen_commands(experiment, everything) for manifest in seeds]
