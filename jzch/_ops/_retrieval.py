"""Retrieval: a table's best ids for a query, random ids, and how common an id is."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jzch._base import _checks
from jzch._base._array_compat import standard_promotion
from jzch._base._faults import explain
from jzch._base._format import MAX_BATCH, Fault
from jzch._base._symbols import is_symbolic
from jzch._inputs import _batch
from jzch._inputs._bags import Bags
from jzch._inputs._ids import Ids
from jzch._ops import _choose, _lookup
from jzch._ops._queries import Query, pool
from jzch._storage import _frozen, _heads
from jzch._storage._readable import Readable, check_readable
from jzch._storage._table import Table, check_table, is_cache


def top_k(
    table: Readable, queries: ArrayLike, k: int, exclude: Ids | Bags | None = None
) -> tuple[jax.Array, Ids]:
    """Returns the k held ids whose vectors have the largest inner product with each query.

    The search is exact, in float32. Among equal scores the lower id, as uint64, comes first. NaN
    ranks above every number, as in `jax.lax.top_k`. If the table has too few ids, the result is
    padded with missing ids that score -inf. The scores have the same gradient as scores computed
    from `lookup(table, ids, touch=False)`.

    Args:
        table: The table, live or frozen. A tiered one is refused.
        queries: [..., features], taken as float32.
        k: How many ids to return for each query. Under `jit` it is static.
        exclude: The ids that each query must not get, such as its user's history: `Ids` of shape
            [..., length], padded with missing ids, or `Bags` with one bag for each query.

    Returns:
        The float32 scores and the ids, both [..., k], best first.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> jzch.top_k(table, [2.0, 1.0], 3)
        (Array([ 10.,   4., -inf], dtype=float32), Ids([8, 7, None], shape=(3,)))
    """
    table = _complete_table(table, "jzch.top_k")
    if isinstance(queries, Ids | Bags):
        raise TypeError("jzch.top_k takes vectors as queries. Get those of ids with jzch.lookup.")
    vectors = queries if isinstance(queries, jax.Array) else np.asarray(queries)
    if not jnp.isdtype(vectors.dtype, ("real floating", "integral")):
        raise TypeError(f"jzch.top_k needs queries of real numbers, but got {vectors.dtype}.")
    if vectors.shape[-1:] != (table.features,):
        raise ValueError(
            f"jzch.top_k needs queries of shape [..., {table.features}], the table's width, but "
            f"got {vectors.shape}."
        )
    lead = vectors.shape[:-1]
    k = _count("k", k, math.prod(lead))
    return _top_k(table, vectors.astype(np.float32), _checked_exclude(exclude, lead), k)


def sample(table: Readable, key: jax.Array, n: int) -> tuple[Ids, jax.Array]:
    """Draws n ids with replacement, each uniformly from those that the table holds.

    The same key gives the same ids on every backend and mesh. An empty table, as at the first step,
    gives missing ids with a `log_q` of 0, so mask them with `ids.present`.

    Args:
        table: The table, live or frozen. A tiered one is refused.
        key: A JAX random key.
        n: How many to draw. Under `jit` it is static.

    Returns:
        `Ids` [n], and float32 [n] `log_q`, the log of the chance that one draw gives that id.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> ids, log_q = jzch.sample(table, jax.random.key(0), 3)
        >>> print(jzch.isin(ids, [7, 8]), np.exp(log_q).round(3))
        [ True  True  True] [0.5 0.5 0.5]
    """
    return _sample(_complete_table(table, "jzch.sample"), key, _count("n", n, 1))


def frequency(table: Table, ids: Ids) -> jax.Array:
    """Returns the share of the table's updates that named each id: its chance to be in a batch.

    An id counts once in each update, and a lookup with `touch=False` does not count. An id that is
    missing or was never counted gives 0, so clamp the share before taking its log. An id that is
    evicted loses its count. Counts are exact up to 2**23, and accurate to about 0.1% beyond that.

    With an admission policy, the updates in which an id waited for its row are estimated:

    - With `after(n)`, they are taken as n - 1, and a waiting id's count is read from the sketch.
      A count is at most n - 1 too high, and at most n // 2 too low for each time that the sketch
      was halved while the id waited. If that could amount to both half of the updates and more
      than the id's estimate, the sketch is far too small, and the result is NaN.
    - With `with_probability(p)`, they are taken as 1 / p - 1, and a waiting id gives 0. The count
      is then right on average, with a standard deviation below 1 / p.

    A table with `lfu(half_life)` is refused, because its counts decay. The result is NaN for a
    table that was restored from a checkpoint whose counts are incomplete in a way that its own
    policies do not explain, and for an id that a tiered table has not fetched.

    Args:
        table: A live table.
        ids: From `jzch.ids`, of any shape.

    Returns:
        A float32 array of the ids' shape.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> tx = jzch.optim.sgd(0.5)
        >>> opt_state = tx.init(table)
        >>> for batch in [7, 8], [7, 9]:
        ...     grad = jzch.lookup_grad(table, jzch.ids(batch), np.ones((2, 2)))
        ...     updates, opt_state = tx.update(grad, opt_state, table)
        ...     table = optax.apply_updates(table, updates)
        >>> print(jzch.frequency(table, jzch.ids([7, 8])))
        [1.  0.5]
    """
    table = check_table(table, "jzch.frequency")
    if (policy := table.eviction) and policy._half_life:
        raise ValueError(
            f"jzch.frequency needs whole counts, but those of eviction={policy} decay. Train from "
            "the start with adaptive(), lru(), ttl(age), lfu() with no half-life, or None."
        )
    if table._spec.read_only:
        raise ValueError("jzch.frequency needs the table itself, not a copy from tier.read.")
    return _lookup.read_scalars(table, ids, "shares", "jzch.frequency")


def _complete_table(table: Readable, caller: str) -> Readable:
    table = check_readable(table, caller)
    table._spec.table_index(caller)
    if not isinstance(table, Table):
        if _checks.is_concrete(table):
            _frozen.check_intact(table)
        return table
    _heads.check_for_fault(table)
    if is_cache(table):
        raise ValueError(f"{caller}: {explain(Fault.INCOMPLETE)}")
    return table


def _count(name: str, value: Any, times: int) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets an array's size, so it must be a Python int, not traced.")
    return _checks.integer(
        name, value, 0, MAX_BATCH // (1 if is_symbolic(times) else max(times, 1))
    )


def _checked_exclude(exclude: object, lead: tuple[int, ...]) -> Ids | Bags | None:
    if exclude is None:
        return None
    exclude = _batch.check_request(exclude, None, "jzch.top_k's exclude")
    if isinstance(exclude, Bags):
        if exclude.lengths.shape != lead:
            raise ValueError(
                f"exclude needs one bag a query, but has {len(exclude)} for queries of leading "
                f"shape {lead}."
            )
    elif exclude.ndim != len(lead) + 1 or any(
        own not in (1, each) for own, each in zip(exclude.shape, lead, strict=False)
    ):
        raise ValueError(
            f"exclude needs a row of ids for each query, of shape {lead} and then any length, but "
            f"has {exclude.shape}. Use ids[:, None] for one id each, or ids[None] for one row for "
            "all."
        )
    return exclude


@functools.partial(jax.jit, static_argnums=3, inline=True)
@standard_promotion()
def _top_k(
    table: Readable, queries: jax.Array, exclude: Ids | Bags | None, k: int
) -> tuple[jax.Array, Ids]:
    if exclude is None:
        exclude = Ids.from_words(np.zeros(1, np.uint32), 0, False)
    if isinstance(exclude, Ids):
        shape = (*queries.shape[:-1], max(exclude.shape[-1], 1))
        pad = [(0, 0)] * (exclude.ndim - 1) + [(0, shape[-1] - exclude.shape[-1])]
        exclude = jax.tree.map(lambda a: jnp.broadcast_to(jnp.pad(a, pad), shape), exclude)
    table_index = table._spec.table_index("jzch.top_k")
    excluded, _, intact = _batch.request(exclude, "sum", table_index)
    found, replayed = _choose.search(table, queries, excluded._replace(scales=None), k)
    scores, ids = found.numbers, Ids(found.low, found.high, found.present)
    (vectors,) = pool(table, [Query(ids, None, table_index)], "zeros", jnp.float32, "twin")
    twin = jnp.sum(vectors * queries[..., None, :], axis=-1)
    # A pipeline replays saved ids and vectors with new queries, so it needs the recomputed scores.
    scores = jnp.where(
        replayed, jnp.where(ids.present, jax.lax.stop_gradient(twin), scores), scores
    )
    scores = _with_gradient_of(scores, twin)
    if intact is None:
        return scores, ids
    # If the bags of `exclude` are not intact, the scores are NaN and the ids are 0, as for a cache
    # under `jit`.
    return scores * intact, Ids(
        ids.low * (intact == 1), ids.high * (intact == 1), ids.present | (intact != 1)
    )


@jax.custom_jvp
def _with_gradient_of(value: jax.Array, twin: jax.Array) -> jax.Array:
    """Returns `value`, with the gradient of `twin`.

    If no gradient is taken, XLA drops the computation of `twin`.
    """
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (_with_gradient_of(*primals), tangents[1]))


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _sample(table: Readable, key: jax.Array, n: int) -> tuple[Ids, jax.Array]:
    log_q, low, high, present, _ = _choose.draw(table, jax.random.bits(key, (n, 2), jnp.uint32))
    return Ids(low, high, present), log_q
