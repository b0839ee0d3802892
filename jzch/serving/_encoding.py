"""Turns ids and vectors into a frozen table's records, with the same bits on every device.

The bits are those of IEEE float32 arithmetic with denormals. XLA flushes denormals, fuses products
into sums and may divide approximately, so nothing here depends on any of those.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend import divide, times
from jzch._base._contract import Coding
from jzch._base._format import Storage

f32, i32, u32 = np.float32, np.int32, np.uint32
Pair = tuple[jax.Array, jax.Array]

# If a vector cannot be stored, word FAULT_WORD of its record is TOO_LARGE or NOT_FINITE. Both are
# NaNs in every storage dtype, so no valid record has them.
FAULT_WORD, TOO_LARGE, NOT_FINITE = 2, u32(0xFFFFFFFE), u32(0xFFFFFFFF)

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_LEAST_SCALE = np.finfo(f32).tiny  # The kernels would flush a smaller scale to zero.
_GAIN = f32(2.0**64)


def encode(coding: Coding, ids: jax.Array, vectors: jax.Array) -> jax.Array:
    """Makes records, rounding each element to the nearest stored value. `ids` is uint32 [n, 2]."""
    if vectors.dtype == jnp.bfloat16:
        bits = vectors.view(np.uint16).astype(i32) << 16
    else:
        bits = vectors.view(i32)
    low, high = _extremes(bits)
    largest = jnp.maximum(low & _MAGNITUDE, high & _MAGNITUDE)
    if coding.storage >= Storage.INT8:
        codes, scale, fits = _quantized(bits, low, high, largest, 2**coding.bits - 1)
        bias = jnp.where(low & _MAGNITUDE == 0, 0, low)  # The bias is never -0.
        leading = [ids, scale.view(u32), bias.view(u32)]
    else:
        rounded, too_large = _FLOATS[coding.storage]
        codes, fits, leading = rounded(bits.view(u32)), largest < too_large, [ids]
    records = jnp.concatenate([*leading, _packed(codes, coding.bits)], axis=1)
    word = jnp.where(fits, records[:, FAULT_WORD, None], TOO_LARGE)
    word = jnp.where(largest < _INFINITY, word, NOT_FINITE)
    return lax.dynamic_update_slice(records, word, (0, FAULT_WORD))


def _bfloat16(bits: jax.Array) -> jax.Array:
    return _shifted_to_nearest(bits, 16)


def _float16(bits: jax.Array) -> jax.Array:
    size, half = bits & _MAGNITUDE, f32(0.5)
    denormal = (size.view(f32) + half).view(u32) - half.view(u32)  # The sum's last bit is 2**-24.
    normal = _shifted_to_nearest(size - (112 << 23), 13)
    return jnp.where(size < 113 << 23, denormal, normal) | bits >> 31 << 15


def _shifted_to_nearest(bits: jax.Array, shift: int) -> jax.Array:
    """Shifts right and rounds to the nearest integer, with ties to even."""
    return (bits + (2 ** (shift - 1) - 1) + (bits >> shift & 1)) >> shift


# For each float storage: the function that rounds a float32's bits to it, and the bits of the
# smallest float32 that rounds to infinity.
_FLOATS: dict[Storage, tuple[Callable[[jax.Array], jax.Array], int]] = {
    Storage.FLOAT32: (jnp.asarray, _INFINITY),
    Storage.BFLOAT16: (_bfloat16, 0x7F7F8000),
    Storage.FLOAT16: (_float16, 0x477FF000),
}


def _extremes(bits: jax.Array) -> Pair:
    """Each row's minimum and maximum, compared as integers. A NaN lies beyond the infinities."""

    def flipped(x: jax.Array) -> jax.Array:
        return x ^ (x >> 31 & _MAGNITUDE)

    def wider(a: Pair, b: Pair) -> Pair:
        return jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])

    # On the CPU, one reduction for both extremes takes a tenth of the time of two reductions.
    keys, limits = flipped(bits), np.iinfo(i32)
    low, high = lax.reduce((keys, keys), (i32(limits.max), i32(limits.min)), wider, (1,))
    return flipped(low)[:, None], flipped(high)[:, None]


def _quantized(
    bits: jax.Array, low: jax.Array, high: jax.Array, largest: jax.Array, top: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The codes, each row's scale, and whether its highest code stands for a finite number.

    A row whose magnitudes are all below 1 / _GAIN is multiplied by _GAIN, which changes no rounding
    and leaves no denormal. In any other row, a denormal is too small to change a code.
    """
    gain = jnp.where(largest < (1 / _GAIN).view(i32), _GAIN, f32(1))
    least = _amplified(low, gain)
    spread = _amplified(high, gain) - least
    scale = jnp.maximum(divide(spread, jnp.full_like(spread, top)), _LEAST_SCALE * gain)
    codes = _nearest_quotient(_amplified(bits, gain) - least, scale, top)
    fits = jnp.isfinite(spread) & jnp.isfinite(scale * top)
    fits &= jnp.isfinite(times(scale, f32(top)) + least)
    return codes, scale * jnp.where(gain == 1, f32(1), 1 / _GAIN), fits


def _amplified(bits: jax.Array, gain: jax.Array) -> jax.Array:
    """Multiplies floats, given as bits, by `gain`. It reads denormals as integers, to keep them."""
    size = bits & _MAGNITUDE
    denormal = (size.astype(f32) * f32(2.0**-85)).view(i32) | bits ^ size
    return jnp.where((size < 1 << 23) & (gain != 1), denormal.view(f32), bits.view(f32) * gain)


def _nearest_quotient(a: jax.Array, b: jax.Array, top: int) -> jax.Array:
    """Returns min(rint(a / b), top), where the quotient is first rounded to float32.

    An approximate quotient gives two candidate integers. The remainder at their midpoint decides
    between them. That remainder is exact wherever it is small, since each product has at most 21
    bits.
    """
    below = jnp.minimum(a / b, f32(top - 1)).astype(i32)
    middle = below.astype(f32) + f32(0.5)
    upper = (b.view(i32) & -(1 << 12)).view(f32)
    rest = a - middle * upper - middle * (b - upper)
    # A quotient within half an ulp of the midpoint rounds to it, and then to the even candidate.
    margin = ((middle.view(i32) & _INFINITY) - (24 << 23) | below << 31).view(f32)
    return below + (rest > margin * b).astype(i32)


def _packed(codes: jax.Array, bits: int) -> jax.Array:
    """Packs codes of `bits` bits each into uint32 words, the first code in the lowest bits."""
    if bits == 32:
        return codes
    codes = codes.astype(np.uint16 if bits == 16 else np.uint8)
    codes = jnp.pad(codes, [(0, 0), (0, -codes.shape[1] % (32 // bits))])
    return (codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes).view(u32)
