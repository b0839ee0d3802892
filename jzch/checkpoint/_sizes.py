"""Gives the tables of `like` the sizes that they were saved with."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jzch import _trees
from jzch._base import _format
from jzch._base._contract import TableArrays
from jzch._storage import _create, _heads, _replanning
from jzch._storage._spec import Spec
from jzch._trees import Path, Unpacked, path_of
from jzch.checkpoint._origins import Origin
from jzch.checkpoint._tables import Pick


def as_saved(
    like: Unpacked,
    origins: Sequence[Origin],
    picks: Sequence[Pick],
    capacities: Sequence[int],
    sharding: Any,
) -> Unpacked:
    """Returns an abstract stack with these capacities, and with room for the saved ids.

    A stack that has the same tables as the saved one also gets its segments and rows, so that it is
    copied unchanged.
    """
    arrays, spec = like
    assert spec is not None
    homes = [_heads.homes(origin.layouts) for origin in origins]
    held = [_heads.sizes(origins[n].heads[homes[n][index]]) for n, index in picks]
    pairs = zip(_replanning.sizes_of(spec), capacities, strict=True)
    sizes = [size._replace(capacity=capacity) for size, capacity in pairs]
    first, *others = origins
    is_same_stack = not others and len(first.layouts) == len(picks)
    if is_same_stack and all(
        s.segments in (None, len(h)) for s, h in zip(sizes, held, strict=True)
    ):
        rows = first.arrays["weights"].shape[1] - int(_format.learns(first.layouts))
        sizes = [_replanning.Size(n, len(h), rows) for n, h in zip(capacities, held, strict=True)]
    new = _replanning.with_room(spec, sizes, dict(enumerate(held)), sharding)
    shapes = _create.shapes(new.length, new.rows, new.sketch_lines, len(new.tables))
    words: Any = {name: jax.ShapeDtypeStruct(shape, np.uint32) for name, shape in shapes.items()}
    shape = (new.length, new.rows, arrays.features)
    weights: Any = jax.ShapeDtypeStruct(shape, arrays.weights.dtype)
    return Unpacked(TableArrays(weights=weights, **words), new)


def with_specs(tree: Any, specs: Mapping[Path, Spec]) -> Any:
    """Gives new Specs to tables and optimizer states. `specs` is by their arrays' paths."""

    def changed(keys: Any, node: Any) -> Any:
        if not _trees.carries_spec(node):
            return node
        paths = (path_of(keys + own) for own, _ in jax.tree.leaves_with_path(node))
        spec = next((specs[path] for path in paths if path in specs), None)
        return node if spec is None else _trees.with_spec(node, spec)

    return jax.tree.map_with_path(changed, tree, is_leaf=_trees.carries_spec)
