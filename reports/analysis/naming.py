"""Finds the words that tell apart results which a table would otherwise show under the same names."""

from collections import defaultdict

from reports.result import Result


def settings_of(representatives: list[Result]) -> list[str]:
    """For each comparable group, the conditions that tell it from groups that would otherwise have its heading.

    Args:
        representatives: One result of each group.

    Returns:
        A text for each group, such as "attacks pgd, precision bf16". It is empty where the heading says enough.
    """
    values_among_peers: dict[object, set[str]] = defaultdict(set)
    for result in representatives:
        for condition, value in result.names.conditions.items():
            values_among_peers[_peers(result, condition)].add(value)
    settings = []
    for result in representatives:
        differing = [
            f"{condition} {value}"
            for condition, value in result.names.conditions.items()
            if len(values_among_peers[_peers(result, condition)]) > 1
        ]
        settings.append(", ".join(differing))
    return settings


def _peers(result: Result, condition: str) -> object:
    """A value that is equal for the groups that a reader could confuse, unless they are told this `condition`.

    Such groups have the same heading, and agree on all the conditions that come before this one.
    """
    setup = result.setup
    conditions = result.names.conditions
    earlier_conditions = tuple(conditions.items())[: list(conditions).index(condition)]
    heading: tuple[object, ...] = (setup.dataset, result.names.model, setup.split)
    # Other data, or another model, under one name would be taken for the same even at another n or eps.
    if condition not in ("data", "model"):
        heading += (setup.norm, setup.radius, setup.n, setup.tries, setup.poison)
    return condition, heading, earlier_conditions


def variant_of(result: Result, group: list[Result]) -> str:
    """What tells a result from the others in its `group` whose defence has the same name. Empty if there are none.

    That is the number of training images where it is enough, and otherwise a version number.
    """
    train_sizes = {
        other.key.without_seed: other.setup.train_n for other in group if other.setup.defense == result.setup.defense
    }
    if len(train_sizes) == 1:
        return ""
    own_size = train_sizes[result.key.without_seed]
    if list(train_sizes.values()).count(own_size) == 1:
        return f"train-n {own_size or 'all'}"
    version = list(train_sizes).index(result.key.without_seed) + 1
    return f"version {version}"
