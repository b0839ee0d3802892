"""jzch's cases of `top_k`. Each checks one call, and returns the function to time."""

import jax
import numpy as np

import jzch
from gpu.one_table import filled
from gpu.reference import sample
from gpu.steps import Call, keys_of
from gpu.workload import BATCHES, Workload, vectors

K = 100


def searching(work: Workload, queries: int) -> Call:
    top_k = jax.jit(jzch.top_k, static_argnums=2)
    table, rows = filled(work), np.arange(work.model.tables[0].rows)
    asked = vectors(work.cotangent_digits, np.arange(BATCHES * queries).reshape(BATCHES, queries))
    batches, keys = jax.device_put([*asked]), keys_of(rows)
    scores, ids = jax.device_get(top_k(table, batches[0], K))
    for query in np.unique(sample(queries, 4)):
        # A row is a sum of digits' vectors, so its score is the sum of theirs. All sums are exact.
        wanted = vectors(work.initial_digits @ asked[0, query], rows)
        near = np.flatnonzero(wanted >= np.partition(wanted, -K)[-K])
        best = near[np.lexsort((keys[near], -wanted[near]))[:K]]
        np.testing.assert_array_equal(ids.to_numpy()[query], keys[best], "the ids")
        np.testing.assert_array_equal(scores[query], wanted[best], "the scores")
    return lambda number: top_k(table, batches[number % BATCHES], K)
