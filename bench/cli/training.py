"""The train command."""

from pathlib import Path

from pydantic import ValidationError

from bench.cli.output import Output
from bench.config import suite
from bench.data import sources
from bench.data.split import Split
from bench.errors import InputError
from bench.machine import devices
from bench.models.training import loop
from bench.models.training.checkpoint import Training


def train(flags: suite.Flags) -> Output:
    shared: suite.Flags = {
        name: flags.pop(name) for name in ("dataset", "data", "norm", "eps", "device") if name in flags
    }
    settings = suite.validate(shared)
    threat, *others = suite.threats_of(settings)
    if others:
        raise InputError("Training takes one --eps.")
    out = flags.pop("out")
    n = flags.pop("n", None)
    dataset = settings.dataset or "cifar10"
    try:
        training = Training.model_validate(
            {"norm": threat.norm, "eps": threat.radius, "augment": dataset != "digits"} | flags
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"--{str(problem['loc'][0]).replace('_', '-')} {problem['input']}: {problem['msg']}."
        ) from None
    device = devices.pick(settings.device)
    data = sources.load(dataset, settings.data, "train", Path.cwd())
    if data is None:
        raise InputError(f"{settings.data} has no training split. Add train.npz.")
    if n is not None and not 2 <= n <= len(data):
        raise InputError(f"--n {n} is out of range: the training set has {len(data):,} images.")
    path = out if out.suffix == suite.CHECKPOINT_SUFFIX else out / f"{training.recipe}{suite.CHECKPOINT_SUFFIX}"
    devices.keep_freed_memory()
    with devices.arithmetic(devices.cores(), tf32=True):
        loop.train(training, Split(data.pixels[:n], data.labels[:n]), path, device)
    return f"{path}\n", 0
