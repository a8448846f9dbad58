"""Declares the commands and their options, and hands each command to the module that carries it out.

A command's docstring is its `--help` text. Each imports its module only when it runs, so that `--help` is quick.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn, ParamSpec

import typer

from bench.cli.output import Output
from bench.errors import InputError, say
from bench.machine import crashes, streams

app = typer.Typer(
    help="Does this test-time defence make this model more robust, and what does it cost?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def option(help: str, *names: str, **settings: Any) -> Any:
    """A `typer.Option` with its help text first, which keeps the declarations of the commands short."""
    return typer.Option(*names, help=help, **settings)


# The options that several commands share.
Out = Annotated[Path, option("The results folder.")]
Models = Annotated[
    str | None,
    option(
        "A comma list of RobustBench IDs, FILE.py:function, timm:NAME, torchvision:NAME, hf:ORG/NAME, "
        "zero-shot:ORG/NAME or checkpoints."
    ),
]
Dataset = Annotated[
    str | None, option("cifar10 (default), cifar100, imagenet or digits. A suite's other models are left out.")
]
Data = Annotated[
    str | None,
    option(
        "A folder with test.npz, test.csv, class folders, Parquet files or CIFAR's batches; or FILE.py:function. "
        "Default: a download to ./data."
    ),
]
Norm = Annotated[str | None, option("Linf (default), L2 or L1.")]
Seed = Annotated[int | None, option("Default 0.")]
Device = Annotated[str | None, option("cpu, cuda or cuda:N. Default: CUDA where there is one.")]
TrackingUri = Annotated[str | None, option("Default: MLFLOW_TRACKING_URI, else SQLite in the results folder.")]
Everything = Annotated[bool, option("Every experiment in the folder.", "--all")]
Experiment = Annotated[str | None, option("An id from `list experiments`, or its start. Default: the last.")]
Normalize = Annotated[
    str | None,
    option(
        "Put in front of the model: MEAN/STD, or cifar10, cifar100, imagenet, mnist, signed, bytes, inverted, bgr or "
        "caffe. none insists on a model that seems not to suit its data."
    ),
]
TrustCode = Annotated[bool, option("Let a bundle's code run without asking.", "--trust-code")]
Details = Annotated[bool, option("Also show the statistics, the audit's steps and each attack's time.", "--details")]
SlurmSetting = Annotated[str | None, option("Default: the cluster's.")]

RESULTS = Path("results")
"""The default results folder."""


@app.command()
def run(
    defenses: Annotated[
        str | None, option("A comma list, such as rfi@k=10+20,jpeg+rfi,Ours=FILE.py:Class. none always runs.")
    ] = None,
    models: Models = None,
    suite: Annotated[
        str | None,
        option(
            "demo, survey, zero-shot, table1, table2, table3, figure2, or a TOML file. "
            "With no --models either: table3 with CUDA, else demo."
        ),
    ] = None,
    dataset: Dataset = None,
    data: Data = None,
    model_dir: Annotated[str | None, option("RobustBench's checkpoint cache. Default: models.")] = None,
    attacks: Annotated[
        str | None, option("Default: apgd-ce,apgd-dlr,autoattack,transfer. Also fast, pgd, none.")
    ] = None,
    n: Annotated[
        int | None,
        option("The first n test images, or a fixed sample if they are sorted by class. Default: all.", "--n"),
    ] = None,
    norm: Annotated[str | None, option("Linf (default), L2 or L1. A comma list runs each at its default eps.")] = None,
    eps: Annotated[
        str | None, option("A fraction, decimal or comma list. Default: 8/255; ImageNet 4/255; L2 0.5; L1 12.")
    ] = None,
    seed: Annotated[str | None, option("One, or a comma list for mean ± sd. Default 0.")] = None,
    device: Device = None,
    batch_size: Annotated[
        int | None, option("Images through the model at once. Default: fitted to the device.")
    ] = None,
    workers: Annotated[int | None, option("Processes. Default: one per GPU, or per core.")] = None,
    precision: Annotated[str | None, option("What attacks search in: auto (default), float32, tf32 or bf16.")] = None,
    compile: Annotated[bool | None, option("Let attacks search on a torch.compile'd model.")] = None,
    evidence: Annotated[bool | None, option("Keep adversarial images for `verify` (default).")] = None,
    executor: Annotated[str | None, option("local (default) or slurm.")] = None,
    slurm_partition: SlurmSetting = None,
    slurm_account: SlurmSetting = None,
    slurm_gpus: Annotated[int | None, option("Per job: 1 (default) or 0. Always 0 with --device cpu.")] = None,
    slurm_cpus: Annotated[int | None, option("Per job. Default 1.")] = None,
    slurm_memory_gb: Annotated[int | None, option("Per job. Default: the cluster's.")] = None,
    slurm_minutes: Annotated[int | None, option("Each job's time limit. Default 240.")] = None,
    slurm_array_size: Annotated[int | None, option("The most jobs in an array. Default 100.")] = None,
    detach: Annotated[bool, option("Submit to Slurm and return.", "--detach")] = False,
    dry_run: Annotated[bool, option("Print the plan, what is cached and the expected cost.", "--dry-run")] = False,
    details: Details = False,
    out: Out = RESULTS,
    tracking_uri: TrackingUri = None,
    tracking: Annotated[bool, option("Log to MLflow.")] = True,
    redo: Annotated[
        list[str] | None, option("Measure again, whatever is stored: timing, a defence or an attack; a comma list.")
    ] = None,
    audit: Annotated[
        bool | None,
        option("Attack every gain further (default). Without it only the named attacks run, and a gain is unverified."),
    ] = None,
    audit_all: Annotated[bool | None, option("Audit every image that is kept, gain or no gain.", "--audit-all")] = None,
    preprocess: Annotated[
        str | None,
        option("A size, such as 32, or a name, such as Res256Crop224. Default: the model's own."),
    ] = None,
    normalize: Normalize = None,
    train_n: Annotated[
        int | None, option("Fit defences on a fixed sample of this many training images. Default: all.")
    ] = None,
    split: Annotated[str | None, option("test (default), or val: held-out training images, for tuning.")] = None,
    baseline: Annotated[str | None, option("The defence that verdicts compare with. Default: none.")] = None,
    timing: Annotated[bool | None, option("Time each row (default). Without it, reports give no time.")] = None,
    budget: Annotated[
        str | None,
        option("Stop after this long, such as 90m or 2h, and print the table so far. Downloads don't count."),
    ] = None,
    margin: Annotated[
        float | None, option("The smallest change, in points, that matters. Each comparison stops once it is settled.")
    ] = None,
    tries: Annotated[
        int | None, option("The attacker sends each image this often. A random defence must always be right.")
    ] = None,
    poison: Annotated[
        int | None, option("The attacker chooses this many images of each batch, to spoil the rest.")
    ] = None,
    curve: Annotated[bool | None, option("Find each image's smallest breaking eps, up to the run's largest.")] = None,
    corruptions: Annotated[str | None, option("A folder in CIFAR-10-C's or ImageNet-C's layout, or generate.")] = None,
    prompt: Annotated[
        list[str] | None, option("For a zero-shot model. Several are averaged. Default: a photo of a {}.")
    ] = None,
    classes: Annotated[
        str | None, option("For a zero-shot model: a file with a name a line. Default: the data's.")
    ] = None,
) -> None:
    """Evaluate defences. The same command again resumes."""
    flags = _as_suite_keys(locals())  # first, while the options are the only local names
    # `flags` describe the experiment, and override those of `suite`, a built-in experiment or a TOML file.
    # In the help above, a row is one defence on one model at one eps, and its gain is its lead in robust accuracy over
    # the baseline. The audit attacks a gain with adaptive attacks, and the verdict says whether it is significant.
    from bench.cli import running  # each command imports its module late, so that --help is quick

    _run_and_exit(
        running.run,
        suite,
        flags,
        out,
        tracking=tracking,
        tracking_uri=tracking_uri,
        detach=detach,
        dry_run=dry_run,
        details=details,
        redo=redo or [],
    )


def _as_suite_keys(options: dict[str, Any]) -> dict[str, Any]:
    """The options of `run` laid out as in a suite (an experiment's TOML file), so that they can override its values.

    Each `--slurm-X` becomes X under `slurm`. Options that such a file can't set are left out.
    """
    command_line_only = ("suite", "detach", "dry_run", "details", "out", "tracking_uri", "tracking", "redo")
    flags = {}
    slurm = {}
    for name, value in options.items():
        if name.startswith("slurm_"):
            slurm[name.removeprefix("slurm_")] = value
        elif name not in command_line_only:
            flags[name] = value
    return flags | {"slurm": slurm}


@app.command()
def report(
    out: Out = RESULTS,
    format: Annotated[
        str, option("table, markdown, latex, csv, html, json, samples, radii, examples or robustbench.")
    ] = "table",
    everything: Everything = False,
    experiment: Experiment = None,
    baseline: Annotated[str | None, option("The defence that verdicts compare with, by its label or name.")] = None,
    columns: Annotated[str | None, option("A comma list, such as clean,worst,overhead,change,verdict.")] = None,
    so_far: Annotated[
        bool, option("Only the images that every row of an unfinished run has finished.", "--so-far")
    ] = False,
    details: Details = False,
    trust_code: TrustCode = False,
) -> None:
    """Show the last experiment, or several, from the stored results alone."""
    from bench.cli import evidence, inspect

    if format.lower() == "examples":  # saves adversarial images, and so needs PyTorch, unlike the other formats
        _run_and_exit(evidence.write_examples, out, everything, experiment, trust_code)
    else:
        _run_and_exit(inspect.report, out, format, everything, experiment, baseline, columns, so_far, details)


@app.command()
def explain(
    defense: Annotated[str, typer.Argument(help="A defence's label or name, or none.")],
    index: Annotated[int | None, typer.Argument(help="An image's index in your data.")] = None,
    out: Out = RESULTS,
    experiment: Experiment = None,
    model: Annotated[str | None, option("Which model's row, if there are several.")] = None,
    eps: Annotated[str | None, option("Which eps.")] = None,
    seed: Annotated[int | None, option("Which seed.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Say why a defence has its verdict, or what became of one image, with a picture."""
    from bench.cli import evidence

    _run_and_exit(evidence.explain, out, experiment, defense, index, trust_code, model=model, eps=eps, seed=seed)


@app.command()
def export(
    bundle: Annotated[Path, typer.Argument(help="The zip file to write.")],
    out: Out = RESULTS,
    device: Device = None,
    everything: Everything = False,
    experiment: Experiment = None,
    allow: Annotated[list[str] | None, option("Pack this find of the search for secrets, by the id shown.")] = None,
) -> None:
    """Pack the last experiment, anonymously, with the images, models and code that a reviewer needs to verify it."""
    from bench.cli import evidence

    _run_and_exit(evidence.export, out, bundle, device, everything, experiment, allow or [])


@app.command()
def ui(
    out: Out = RESULTS,
    port: Annotated[int | None, option("Default: 5000, or a free one.", min=1, max=65535)] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Start the MLflow UI on 127.0.0.1, and print the link to the comparison charts."""
    from bench.cli import inspect

    raise typer.Exit(inspect.ui(out, port, tracking_uri))


@app.command("list")
def list_names(
    kind: Annotated[str | None, typer.Argument(help="defenses, attacks, suites, models or experiments.")] = None,
    out: Out = RESULTS,
) -> None:
    """List the defences, attacks and suites, RobustBench's models, or a folder's experiments."""
    from bench.cli import listing

    # These are the names that the other commands accept. A suite is a ready-made experiment.
    _run_and_exit(listing.show, kind, out)


@app.command()
def check(
    name: Annotated[str, typer.Argument(help="A defence or an attack, as `run` takes it.")],
    models: Annotated[str | None, option("The model to test it on. Default: the demo's.")] = None,
    dataset: Dataset = None,
    data: Data = None,
    device: Device = None,
    normalize: Normalize = None,
) -> None:
    """Test a defence or an attack against its interface."""
    from bench.cli import checking

    # This lets the author of a new one find bugs before a long run.
    flags = {"models": models, "dataset": dataset, "data": data, "device": device, "normalize": normalize}
    _run_and_exit(checking.check, name, flags)


@app.command()
def verify(
    out: Out = RESULTS,
    device: Device = None,
    everything: Everything = False,
    experiment: Experiment = None,
    trust_code: TrustCode = False,
    attack: Annotated[bool, option("Also attack a sample of the images that are called robust.", "--attack")] = False,
) -> None:
    """Check every figure of the last experiment again, and say what can't be checked."""
    from bench.cli import evidence

    _run_and_exit(evidence.verify, out, device, everything, experiment, trust_code, attack)


@app.command()
def status(out: Out = RESULTS) -> None:
    """Show what is done, running, failed and left."""
    from bench.cli import inspect

    # It counts the jobs of the last `run` in the results folder `out`, which may still be going on elsewhere.
    _run_and_exit(inspect.status, out)


@app.command()
def sync(out: Out = RESULTS, tracking_uri: TrackingUri = None) -> None:
    """Rebuild MLflow from the stored results. Repeating it adds nothing."""
    from bench.cli import inspect

    # The results folder `out` is the source of truth, so this catches up after MLflow was out of reach or deleted.
    _run_and_exit(inspect.sync, out, tracking_uri)


@app.command()
def train(
    recipe: Annotated[str, option("standard, pgd, iat, cw, robust-features or noise.")],
    arch: Annotated[str | None, option("resnet18 (default) or small.")] = None,
    dataset: Dataset = None,
    data: Data = None,
    n: Annotated[
        int | None,
        option("The first n training images, or a fixed sample if they are sorted by class. Default: all.", "--n"),
    ] = None,
    epochs: Annotated[int | None, option("Default 200.")] = None,
    batch_size: Annotated[int | None, option("Default 128.")] = None,
    lr: Annotated[float | None, option("Default 0.1, cut tenfold at a half and three quarters of the epochs.")] = None,
    momentum: Annotated[float | None, option("Default 0.9. The paper prints 0.1, probably in error.")] = None,
    weight_decay: Annotated[float | None, option("Default 0.0002.")] = None,
    norm: Norm = None,
    eps: Annotated[str | None, option("Default: 8/255; 0.5 in L2.")] = None,
    steps: Annotated[int | None, option("Attack steps per batch. Default 10.")] = None,
    inversion_steps: Annotated[int | None, option("Steps per image for robust-features. Default 1000.")] = None,
    augment: Annotated[bool | None, option("Random crops and flips (default, except for digits).")] = None,
    seed: Seed = None,
    device: Device = None,
    out: Annotated[Path, option("A .safetensors file, or a folder for RECIPE.safetensors.")] = Path("checkpoints"),
    sigma: Annotated[float | None, option("Of the Gaussian noise in the recipe noise. Default 0.25.")] = None,
) -> None:
    """Train one of Table 1's models, or one to smooth. The same command again resumes."""
    # These are base classifiers to test defences on: those of the RFI paper's Table 1, or one for randomised smoothing.
    # pgd, cw and iat are adversarial training: plain, on Carlini and Wagner's margin loss, and interpolated (mixup).
    # robust-features is ordinary training on images that were remade to hold only robust features.
    flags = {name: value for name, value in locals().items() if value is not None}  # the options that were given
    from bench.cli import training

    _run_and_exit(training.train, flags)


Arguments = ParamSpec("Arguments")


def _run_and_exit(command: Callable[Arguments, Output], *args: Arguments.args, **kwargs: Arguments.kwargs) -> NoReturn:
    """Calls a `command`, prints the text that it returns to stdout, and exits with the status that it returns.

    Whatever else is printed meanwhile, by us or by a plugin, goes to stderr, so that stdout holds only the result.
    """
    try:
        # `step` names the work to blame if the process dies, so that a restart reports the crash and doesn't repeat it.
        with streams.stdout_to_stderr(), crashes.step("the command"):
            output = command(*args, **kwargs)
    except KeyboardInterrupt:
        say("Interrupted. Finished work is kept: the same command resumes.")
        raise typer.Exit(130) from None  # the shell's status for Ctrl-C
    print(output.text, end="", flush=True)
    raise typer.Exit(output.exit_status)


def run_cli() -> None:
    """Runs the command in `sys.argv`. An expected error ends it with one message and an exit status, not a traceback.

    The status is 2 for bad input, and 1 for a crash, a lost GPU or an error of the operating system.
    """
    is_run_as_module = Path(sys.argv[0]).name == "__main__.py"  # decides how usage messages name the program
    try:
        app(prog_name="python -m bench" if is_run_as_module else None)
    except InputError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except crashes.CrashError as error:
        say(f"Error: the command can't go on, as {error}. Finished work is kept.")
        sys.exit(1)
    except crashes.DeviceLostError as error:
        say(f"Error: the GPU failed ({error.args[0]}). Finished work is kept: the same command resumes.")
        sys.exit(1)
    except OSError as error:
        say(f"Error: {error}. Finished work is kept: mend that, and the same command resumes.")
        sys.exit(1)
