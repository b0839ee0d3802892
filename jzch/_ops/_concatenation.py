"""Checks that the features of `concatenate=True` have their vectors in matching rows."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jzch._base import _checks, _memory
from jzch._inputs import _batch, _padding
from jzch._inputs._bags import Bags
from jzch._inputs._batch import Unpooled
from jzch._ops._queries import Query


def checked(
    stacks: Sequence[dict[str, Query]], inputs: Mapping[str, Any]
) -> list[dict[str, Query]]:
    """Returns each stack's queries, or raises if their rows do not match.

    Traced bags that are not pooled, and have different lengths, are marked so that they read NaN.
    """
    queries = collections.ChainMap(*stacks)
    shapes = {name: _batch.result_shape(q.ids, q.combiner) for name, q in queries.items()}
    unpooled = {name: inputs[name] for name, q in queries.items() if isinstance(q.ids, Unpooled)}
    if unpooled and len(unpooled) < len(queries):
        raise ValueError(
            f"concatenate=True cannot join {sorted(unpooled)}, which with pooled=False give a "
            f"vector for each entry, to {sorted(queries.keys() - unpooled.keys())}. Look them up "
            "in a call of their own, or leave concatenate out."
        )
    if unpooled:
        matches = _have_same_lengths(unpooled)
        return [{name: _nan_unless(matches, q) for name, q in own.items()} for own in stacks]
    if len(set(shapes.values())) != 1:
        raise ValueError(
            "concatenate=True needs one or more features, with a vector of each for every example, "
            f"but their vectors are laid out as {shapes}. Give each sequence a combiner, or look "
            "it up in a call of its own."
        )
    return list(stacks)


def _have_same_lengths(features: Mapping[str, Bags]) -> Any:
    """Whether the bags and their padding lie at the same entries. Known differences raise."""
    if all(map(_padding.is_for_numpy, features.values())):
        features = _memory.on_host(dict(features))
    (name, first), *others = features.items()
    matches: Any = True
    for other, bags in others:
        same: Any = (len(bags), bags.values.size) == (len(first), first.values.size)
        if same:
            bag_ids = bags._arrays.relative_bag_ids == first._arrays.relative_bag_ids
            same = (bags.lengths == first.lengths).all() & bag_ids.all()
        if _checks.is_concrete(same) and not same:
            raise ValueError(
                f"concatenate=True joins features with pooled=False entry by entry, so {name!r} "
                f"and {other!r} need bags of the same lengths, with the same pad_to. Leave "
                "concatenate out to get each feature's own vectors."
            )
        matches &= same
    return matches


def _nan_unless(condition: Any, query: Query) -> Query:
    ids: Any = query.ids
    return dataclasses.replace(query, ids=ids._replace(intact=ids.intact & condition))
