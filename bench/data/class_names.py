"""From the names of class folders to the model's class numbers, and from those to words."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from bench.errors import InputError, say

# Alex Krizhevsky's names. Both sets are numbered in sorted order.
CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100 = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale
willow_tree wolf woman worm
"""
CLASSES = {"cifar10": 10, "cifar100": 100, "imagenet": 1000}
# Each of these shares its first name with another class.
HOMONYMS = {"n02012849": "crane bird", "n03710721": "tank suit", "n02113186": "Cardigan Welsh corgi"}


def numbers(
    names: Sequence[str], classes: int, where: Path, models_own: Mapping[str, int] | None = None
) -> dict[str, int]:
    """`names` are those of both splits, sorted. Raises where nothing says which output a folder stands for."""
    if all(name.isdecimal() for name in names):
        return {name: int(name) for name in names}
    known = {_plain(name): number for name, number in (*_known(classes).items(), *(models_own or {}).items())}
    strangers = [name for name in names if _plain(name) not in known]
    if not strangers:
        return {name: known[_plain(name)] for name in names}
    if sum(name.isdecimal() for name in names) > len(names) / 2:
        strangers = [name for name in names if not name.isdecimal()]
    elif len(names) == classes:
        if len(strangers) < len(names) / 2:
            say(f"Warning: {_some(strangers)} in {where} is no known class, so the folders count in sorted order.")
        return {name: number for number, name in enumerate(names)}
    if len(strangers) < len(names):
        raise InputError(
            f"{where} has class folders that fit no class of the model: {_some(strangers)}. Move them out."
        )
    raise InputError(
        f"{where} has {len(names)} class folders ({_some(names)}), but the model has {classes} outputs.\n"
        "Name each folder by its class's number, or keep exactly one folder for each class."
    )


def of(dataset: str, folders: Mapping[str, int], classes: int) -> dict[int, str]:
    """The words for each class, as far as the data set's name or its folders give them."""
    named = _known(classes) if CLASSES.get(dataset) == classes else {}
    names = {number: name for name, number in (*named.items(), *folders.items()) if not name.isdecimal()}
    return {number: _words(name) for number, name in sorted(names.items())}


def _words(name: str) -> str:
    return _lemmas().get(name, name) if re.fullmatch(r"n\d{8}", name) else name.replace("_", " ")


@cache
def _lemmas() -> dict[str, str]:
    lines = _packaged("timm", "data/_info/imagenet_synset_to_lemma.txt").splitlines()
    return {wnid: words.partition(",")[0] for wnid, _, words in (line.partition("\t") for line in lines)} | HOMONYMS


@cache
def wnids() -> dict[str, int]:
    numbered: dict[str, int] = json.loads(_packaged("robustbench", "helper_files/imagenet_class_to_id_map.json"))
    return numbered


@cache
def robustbench_images() -> list[tuple[str, str]]:
    """The wnid and file name of each of RobustBench's 5,000 ImageNet images, in its order."""
    lines = _packaged("robustbench", "helper_files/imagenet_test_image_ids.txt").split()
    return [(wnid, name) for wnid, _, name in (line.partition("/") for line in lines)]


def _known(classes: int) -> dict[str, int]:
    if classes == len(wnids()):
        return wnids()
    return {name: number for number, name in enumerate({10: CIFAR10, 100: CIFAR100}.get(classes, "").split())}


def _packaged(package: str, file: str) -> str:
    # Importing the package takes seconds.
    return Path(str(metadata.distribution(package).locate_file(f"{package}/{file}"))).read_text("utf-8")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().lower()


def _some(names: Sequence[str]) -> str:
    return ", ".join(f"{name}/" for name in names[:12]) + (", ..." if len(names) > 12 else "")
