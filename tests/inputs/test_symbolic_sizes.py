"""One exported program gives, at every size, what the same operation gives on the host."""

import jax
import numpy as np
import pytest
from support.harness import assert_same_bits
from support.marks import slow_except

import jzch

POOL = [None, 0, 1, 2**32, 2**32 + 1, 2**63, 2**64 - 1]


def compact(bags):
    """Inside `jit`, cut bags keep their number of entries."""
    return jzch.bags(bags, pad_to=64) if isinstance(bags, jzch.Bags) else bags


def draw(rng, shape):
    return jzch.ids(np.array(POOL, object)[rng.integers(len(POOL), size=shape)])


def bags(ids, lengths):
    return jzch.bags(ids, lengths, ids.present * np.float32(2))


# Each takes ids [n], ids [m, k], and lengths [2 * m] that sum to n.
OPERATIONS = {
    "isin": lambda a, b, _: jzch.isin(a, b),
    "isin of perhaps none": lambda a, b, _: jzch.isin(b, a[1:]),
    "where": lambda a, b, _: jzch.where(a == a[::-1], a, None),
    "concatenate": lambda a, b, _: jzch.concatenate([a, b, [1]], None),
    "sequences": lambda a, b, _: jzch.ids([a, b[0]], pad_to=3, side="left"),
    "sequences of a matrix": lambda a, b, _: jzch.ids(b.low, narrow=True, pad_to=3),
    "bags of rows": lambda a, b, _: jzch.bags([a, [7], b[0]]),
    "bags of a matrix": lambda a, b, _: jzch.bags(b, weights=b.present * np.float32(2)),
    "known lengths": lambda a, b, _: jzch.bags(jzch.where(False, a, None), [1, 0]),
    "pad_to": lambda a, b, lengths: jzch.bags(a, lengths, pad_to=2 * a.size),
    "slice": lambda a, b, lengths: bags(a, lengths)[1:],
    "split": lambda a, b, lengths: bags(a, lengths).split(2)[1],
    "concatenate bags": lambda a, b, lengths: jzch.concatenate([bags(a, lengths), jzch.bags(b)]),
}


@pytest.mark.parametrize("name", slow_except(["isin", "concatenate bags"], OPERATIONS))
def test_an_exported_operation(rng, name):
    def inputs(n, m, k):
        lengths = np.bincount(rng.integers(2 * m, size=n), minlength=2 * m).astype(np.int32)
        return draw(rng, n), draw(rng, (m, k)), lengths

    specs = jax.export.symbolic_args_specs(inputs(1, 1, 1), ("n", "m, k", "2 * m"))
    program = jax.export.export(jax.jit(OPERATIONS[name]))(*specs)
    for given in (inputs(1, 1, 1), inputs(9, 3, 2)):
        assert_same_bits(compact(program.call(*given)), compact(OPERATIONS[name](*given)))


def test_numbers_cannot_be_checked_against_a_symbolic_number_of_bags():
    (spec,) = jax.export.symbolic_args_specs((jzch.ids([[1]]),), "m, k")
    with pytest.raises(TypeError, match="only a slice"):
        jax.eval_shape(lambda ids: jzch.bags(ids)[np.array([0])], spec)
