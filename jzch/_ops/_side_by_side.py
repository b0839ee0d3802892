"""The outputs of a collection as one array, with as few copies as their shapes allow."""

import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jzch._base._habits import standard_promotion
from jzch._inputs import _batch, _padding
from jzch._inputs._ids import Ids
from jzch._ops._lookup import Query
from jzch._storage._readable import Readable


def check_shapes(queries: Mapping[str, Query]) -> None:
    shapes = {name: _batch.result_shape(q.ids, q.combiner) for name, q in queries.items()}
    if len(set(shapes.values())) != 1:
        raise ValueError(
            "concatenate=True needs one or more features, with a vector of each for every example, "
            f"but their vectors are laid out as {shapes}. Give each sequence a combiner, or look "
            "it up in a call of its own."
        )


def interleave(
    table: Readable, queries: Mapping[str, Query], names: Sequence[str]
) -> dict[str, Query]:
    """Makes one query, under its first name, of a stack's neighbours whose ids are alike.

    It asks example by example. So the kernel writes the concatenated vectors, and the update reads
    their gradient as it stands. Meshes do the same, since a pipeline's carry holds these shapes.
    """
    requests = [query.ids for query in queries.values()]
    if not _padding.is_tracing() or _padding.is_known_before_run(requests, table.index):
        return dict(queries)  # Eager features are padded apart, so as to share programs.

    def kind(name: str) -> object:
        query = queries.get(name)
        if query is None or not isinstance(query.ids, Ids):
            return name
        return query.ids.shape, query.combiner, jax.typeof(query.ids.low).sharding.spec

    runs = (list(run) for _, run in itertools.groupby(names, kind))
    return {run[0]: _as_one([queries[name] for name in run]) for run in runs if run[0] in queries}


def _as_one(queries: Sequence[Query]) -> Query:
    if len(queries) == 1:
        return queries[0]
    combiner = queries[0].combiner
    axis = -1 if combiner is None else -2
    ids = jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *(query.ids for query in queries))
    return Query(ids, combiner, tuple(query.member for query in queries))


@standard_promotion()
def concatenate(vectors: Mapping[str, jax.Array]) -> jax.Array:
    """In the names' order: Flax's transforms sort a module's dicts, so no other would last."""
    return jnp.concatenate([vectors[name] for name in sorted(vectors)], axis=-1)
