"""All the GPU checks, with no network and no MLflow: python -m benchmarks.gpu

It runs every defence but diffpure and clipure, which need a download, and most attacks on the device, and verifies
evidence on the CPU. Then it compares speeds and overheads on WRN-28-10, briefly trained here on enlarged digits.
`--device cpu --small` rehearses it without a GPU.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench.cli import measure
from bench.config import registry
from bench.errors import InputError
from bench.machine import devices
from bench.models.loaders.zoo import ZooModel
from bench.models.training.networks import small
from bench.results import reading
from benchmarks import workload
from benchmarks.compare import print_scores
from benchmarks.contest import Contest

PAPER_OVERHEADS = {"none": 1, "rfi": 1, "sodef": 2, "antiadv": 8}


def architecture(name: str) -> torch.nn.Module:
    if name == "small":
        return small((3, 32, 32), 10)
    return ZooModel.find("Carmon2019Unlabeled", "cifar10", "Linf", Path()).architecture()


def load(file: Path) -> torch.nn.Module:
    model = architecture(file.stem)
    model.load_state_dict(load_file(file))
    return model


def trained_flags(name: str, folder: Path, device: torch.device, batches: int) -> dict[str, object]:
    with devices.seeded(0):
        save_file(workload.harden(architecture(name), device, batches).state_dict(), folder / f"{name}.safetensors")
    loader = "from pathlib import Path\nfrom benchmarks.gpu import load\n"
    (folder / f"{name}.py").write_text(loader + "model = load(Path(__file__).with_suffix('.safetensors'))\n")
    data = workload.write_data(folder / "digits")
    return {"models": f"{folder}/{name}.py:model", "data": str(data), "eps": workload.EPS, "device": str(device)}


def check_everything_runs(device: torch.device, n: int) -> list[str]:
    contest = Contest({"models": "digits-cnn", "eps": workload.EPS, "n": n, "device": str(device)})
    problems = []
    names = [name.replace("smoothing", "smoothing@draws=12@samples=50") for name in registry.DEFENSES.built_in]
    everyone = {"defenses": names, "skip_unsuited": True}
    run = contest.finished(**everyone, attacks="apgd-ce@steps=10,pgd@steps=10,transfer", audit=False)
    manifest = run.manifest
    problems += [f"{row.defense}: {row.failed}" for row in reading.load(run.store, manifest) if row.failed]
    run = contest.finished(defenses="antiadv,hedge@steps=1", attacks="transfer", audit_all=True, n=2)
    problems += [f"audit: {row.failed}" for row in reading.load(run.store, run.manifest) if row.failed]
    for norm, eps in (("Linf", workload.EPS), ("L2", 0.7)):
        run = contest.finished(attacks="apgd-dlr,autoattack,fast", norm=norm, eps=eps)
        manifest = run.manifest
        problems += [f"{norm}: {row.failed}" for row in reading.load(run.store, manifest) if row.failed]
        findings, status = measure.verify(run.store.root, "cpu")
        if status:
            problems.append(findings)
    return problems


def compare_speeds(contest: Contest, on_gpu: bool) -> list[str]:
    scores = {"library autoattack": contest.library("autoattack")}
    scores |= {attack: contest.ours(attack) for attack in ("autoattack", "fast")}
    if on_gpu:
        scores |= {f"autoattack, {kind}": contest.ours("autoattack", precision=kind) for kind in ("float32", "bf16")}
    print_scores(scores)
    limit = scores["library autoattack"].robust + 1
    return [f"{name} left {score.robust} images" for name, score in scores.items() if score.robust > limit]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="a small network in place of WRN-28-10")
    parser.add_argument("--n", type=int, default=24)
    arguments = parser.parse_args()
    try:
        device = devices.pick(arguments.device)
    except InputError as error:
        parser.error(str(error))
    print(devices.describe(device, devices.cores()), flush=True)
    problems = check_everything_runs(device, arguments.n)
    with tempfile.TemporaryDirectory() as folder:
        flags = trained_flags("small" if arguments.small else "wrn-28-10", Path(folder), device, batches=200)
        contest = Contest(flags | {"n": arguments.n})
        for record in contest.records(defenses=list(PAPER_OVERHEADS), attacks="none"):
            paper = PAPER_OVERHEADS[record["defense"]]
            print(f"{record['defense']:8} overhead {record['overhead']:.2f}x (the paper: {paper}x)", flush=True)
        problems += compare_speeds(contest, device.type == "cuda")
    print("\n".join(problems) or "All checks passed.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
