"""Finds TorchRec's tables among the keys of its state."""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

# TorchRec up to 0.8 keeps the vectors under the last two names, instead of the first or as well.
_HOLDERS = ("_embedding_module", "_embedding_bag_collection", "_embedding_collection")
_WEIGHT = re.compile(
    rf"(?P<module>(?:.*?\.)??)(?:(?P<holder>{'|'.join(_HOLDERS)})\.)?"
    r"(?:embedding_bags|embeddings)\.(?P<table>[^.]+)\.weight"
)
_INDEX = re.compile(
    r"(?P<prefix>(?P<module>(?:.*?\.)??)(?:_managed_collision_collection\.)?"
    r"_managed_collision_modules\.(?P<table>[^.]+)\.).+"
)


class TableKeys(NamedTuple):
    """Where one table's entries are.

    Attributes:
        path: The dotted path of its module, and then its name.
        weight: The key of its vectors, if it has any.
        prefix: What the keys of its managed-collision module start with, if it has one.
    """

    path: str
    weight: str | None
    prefix: str | None

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def choose(keys: Iterable[str], names: Iterable[str] | None) -> dict[str, TableKeys]:
    """Finds the named tables, or all if `names` is None. A name is any dotted suffix of a path."""
    listings = _listings(list(keys))
    if not listings:
        raise ValueError(
            "This state has no TorchRec table: no key ends in embedding_bags.<table>.weight or "
            "embeddings.<table>.weight. Pass the state_dict() of the model."
        )
    chosen = {}
    for name in [each.name for each in listings] if names is None else names:
        found = [each for each in listings if f".{each.path}".endswith(f".{name}")]
        found = [each for each in found if each.path == name] or found
        if not found:
            paths = [each.path for each in listings]
            raise ValueError(f"This state has no table {name!r}. Its tables are {paths}.")
        chosen[name] = found[0]
        if len(found) > 1 or (names is None and sum(e.name == name for e in listings) > 1):
            paths = [each.path for each in listings if each.name == found[0].name]
            raise ValueError(
                f"Several tables are named {name!r}. Choose among them by path: tables={paths}."
            )
    return chosen


def momentum_keys(keys: Iterable[str], listing: TableKeys) -> list[str]:
    """Returns the keys that best match a table's `momentum1`.

    A fused optimizer saves it under the weight's key, without any prefix that the user added to the
    model's keys. The keys that share the longest suffix with the weight's module are returned.
    """
    ending, found = f".{listing.name}.momentum1", collections.defaultdict(list)
    for key in keys:
        if key.endswith(ending):
            parts = key.removesuffix(ending).split(".")
            for start in range(len(parts)):
                after_state = start == 0 or parts[start - 1] == "state"
                if after_state and f".{listing.weight}".endswith(".".join(["", *parts[start:]])):
                    found[len(parts) - start].append(key)
    return found[max(found)] if found else []


def _listings(keys: list[str]) -> list[TableKeys]:
    indexes = {m["module"] + m["table"]: m["prefix"] for m in map(_INDEX.fullmatch, keys) if m}
    weights = collections.defaultdict(list)
    for match in filter(None, map(_WEIGHT.fullmatch, keys)):
        weights[match["module"] + match["table"]].append(match)
    listings = []
    for path in sorted({*indexes, *weights}):
        held = {match["holder"]: match[0] for match in weights[path]}
        weight = next((held[holder] for holder in (*_HOLDERS, None) if holder in held), None)
        listings.append(TableKeys(path, weight, indexes.get(path)))
    return listings
