"""A small training run, with eviction, whose results show whether a backend works."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jzch import optim
from jzch._grad._autodiff import value_and_grad
from jzch._inputs._id_inputs import ids as make_ids
from jzch._ops._inspect import items, stats
from jzch._ops._lookup import locate, lookup
from jzch._storage._table import Table

Values = dict[str, np.ndarray[Any, Any]]

_RATE, _EPS, _STEPS = 0.1, 1e-3, 12
_TX = optim.adagrad(_RATE, _EPS)


class SelfTestResult(NamedTuple):
    """The run's `values`, and the `expected` result for those that NumPy can compute."""

    values: Values
    expected: Values


def run() -> SelfTestResult:
    """Trains a small table that has to evict, and returns what it then holds.

    Each bag has one of eight popular ids. They occur in every step and are never evicted, so NumPy
    can compute their vectors.
    """
    rng = np.random.default_rng(0)
    keys = rng.integers(2**64, size=2000, dtype=np.uint64)
    popular, table = make_ids(keys[:8]), Table.create(200, 12)
    state = _TX.init(table)
    vectors, squares = np.asarray(lookup(table, popular), np.float64), 0.0
    for _ in range(_STEPS):
        bags = np.c_[np.tile(keys[:8], 4), rng.choice(keys[8:], (32, 3))]
        slopes = rng.standard_normal((32, 12), np.float32)
        table, state = _step(table, state, make_ids(bags), slopes)
        gradients = slopes.reshape(4, 8, 12).sum(axis=0, dtype=np.float64)
        squares += gradients**2
        vectors -= _RATE * gradients / (np.sqrt(squares) + _EPS)
    held, trained = items(table)
    values = {
        "the held ids": held,
        "the rows": locate(table, make_ids(keys)),
        "the counts": [count for count in stats(table).values() if isinstance(count, int)],
        "the vectors": trained,
        "the popular ids' vectors": lookup(table, popular),
    }
    arrays = {name: np.asarray(value) for name, value in values.items()}
    return SelfTestResult(arrays, {"the popular ids' vectors": vectors})


def differences(values: Values, expected: Values) -> list[str]:
    """Returns the names of the values that differ. Floats may differ by up to 1e-4."""

    def agree(a: Any, b: Any) -> bool:
        if a.shape != b.shape or a.dtype.kind != "f":
            return np.array_equal(a, b)
        return np.allclose(a, b, rtol=0, atol=1e-4)

    return [name for name in expected if not agree(values[name], expected[name])]


@jax.jit
def _step(table: Table, state: Any, ids: Any, slopes: jax.Array) -> tuple[Any, Any]:
    _, grad = value_and_grad(lambda t: jnp.sum(lookup(t, ids, combiner="sum") * slopes))(table)
    updates, state = _TX.update(grad, state, table)
    return optax.apply_updates(table, updates), state
