"""Initial vectors, and the rounding of weights to their storage type."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend.jax._blocks import BlockSizes, get, once
from jzch._backend.jax._floats import over, times
from jzch._backend.jax._hash import U64, field, stream, u32
from jzch._base._format import LAYOUT_WORDS, Distribution, Layout

f32 = np.float32
_ROOT_HALF = 0x3F3504F3  # The bits of sqrt(1/2).


def initial(
    layouts: jax.Array, table_ids: jax.Array, hashes: U64, width: int, dtype: Any
) -> jax.Array:
    """The vectors of ids that have no row, rounded as a table would store them.

    A frozen table's learned vector is in `layouts`. A live table's is not, so its ids get zeros.
    """
    # Without the barrier, XLA hoists a dozen kernels out of the caller's loop.
    layouts, hashes = once((layouts, hashes))

    def make(any_normal: bool) -> jax.Array:
        words = (Layout.INIT, Layout.INIT_OFFSET, Layout.INIT_SCALE)
        kind, offset, scale = (field(layouts[:, word], table_ids)[:, None] for word in words)
        normal, columns = kind == u32(Distribution.NORMAL), np.arange(width, dtype=u32)
        if any_normal:
            draws = _units(hashes, jnp.where(normal, 2 * columns, columns))
            draws = jnp.where(
                normal, _standard_normal(draws, _units(hashes, 2 * columns + 1)), draws
            )
        else:
            draws = _units(hashes, columns)
        vectors = offset.view(f32) + times(scale.view(f32), draws)
        other: Any = 0
        if layouts.shape[1] > LAYOUT_WORDS:
            other = get(layouts[:, LAYOUT_WORDS:], table_ids).view(f32)
        return jnp.where(normal | (kind == u32(Distribution.UNIFORM)), vectors, other)

    any_normal = (layouts[:, Layout.INIT] == u32(Distribution.NORMAL)).any()
    return rounded(jax.lax.cond(any_normal, lambda: make(True), lambda: make(False)), dtype)


def _units(hashes: U64, columns: Any) -> jax.Array:
    """Returns random numbers that are uniform on (0, 1), and exactly representable in float32."""
    words = stream(hashes, U64.of(0), columns)
    return ((words >> 9).astype(np.int32).astype(f32) + f32(0.5)) * f32(2**-23)


def _standard_normal(first: jax.Array, second: jax.Array) -> jax.Array:
    """Applies the Box-Muller transform. It uses series, as devices' own log and sine differ."""
    first, second = once((first, second))
    shifted = first.view(u32) + u32(0x3F800000 - _ROOT_HALF)
    power = ((shifted >> 23).astype(np.int32) - 127).astype(f32)
    digits = ((shifted & 0x7FFFFF) + u32(_ROOT_HALF)).view(f32)
    z = (digits - 1) / (digits + 1)
    zz = z * z
    series = 1 + times(zz, f32(1) / 3 + times(zz, f32(0.2) + over(zz, 7)))
    log = times(power, f32(0.69314718)) + times(2 * z, series)

    x = times(second - f32(0.5), f32(3.14159265))
    xx = x * x
    series = f32(1) / 120 + times(xx, f32(-1) / 5040 + over(xx, 362880))
    sine = times(x, 1 + times(xx, f32(-1) / 6 + times(xx, series)))
    return times(jnp.sqrt(-2 * log), sine)


def rounded(values: jax.Array, dtype: Any, noise: jax.Array | None = None) -> jax.Array:
    """Rounds float32 values to `dtype`, which is float32 or bfloat16.

    It rounds to nearest, or stochastically if given `noise`, which is below 2**16 and is added to
    the bits that are cut off.
    """
    if dtype == f32:
        return values
    bits = values.view(u32)
    noise = 0x7FFF + (bits >> 16 & 1) if noise is None else noise
    bits = jnp.where(bits & u32(0x7FFFFFFF) > u32(0x7F800000), bits | 0x400000, bits + noise)
    return (bits >> 16).astype(np.uint16).view(dtype)


def rounding_noise(hashes: U64, step: jax.Array, width: int) -> jax.Array:
    return stream(hashes, U64(step, u32(1)), np.arange(width, dtype=u32)) >> 16


def writable(weights: jax.Array, sizes: BlockSizes) -> jax.Array:
    """Returns the weights in the dtype that a loop should write. View them as their own afterwards.

    XLA's CPU scatter converts a whole bfloat16 array to float32 and back, which a loop would do for
    every block. Viewing the array as uint16 costs only two passes over it for the whole write.
    """
    return weights.view(np.uint16) if sizes.on_cpu and weights.dtype != f32 else weights


def gathered(vectors: jax.Array, places: jax.Array, sizes: BlockSizes) -> jax.Array:
    """Returns float32 vectors unchanged, in a way that speeds up the gather that read them.

    On the CPU, LLVM unrolls a short gather and then moves one number at a time, which is several
    times slower. Some operations that change nothing make the gather too long to unroll, so it gets
    vectorised. `places` are the gather's indices. A vector whose place is negative is corrupted.
    """
    width = vectors.shape[1]
    if not sizes.on_cpu or width < 32:
        return vectors
    words, zero = vectors.view(u32), places.view(u32)[:, None] >> 31
    for _ in range(128 // width):
        words = (words + zero) ^ zero
    return words.view(f32)


def widened(vectors: jax.Array) -> jax.Array:
    """Converts vectors to float32, from a table's dtype or from the uint16 of `writable`."""
    return (
        vectors if vectors.dtype == f32 else (vectors.view(np.uint16).astype(u32) << 16).view(f32)
    )
