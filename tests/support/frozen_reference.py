"""A frozen table's records in NumPy's float32 arithmetic, and vectors that are hard to round."""

import jax.numpy as jnp
import numpy as np

f32 = np.float32
TOPS = {"int8": 255, "int4": 15}


def reference(dtype, ids, vectors):
    """Returns the uint32 records that docs/serving.md defines, and which of them can be stored."""
    vectors = vectors.astype(f32)
    with np.errstate(all="ignore"):
        if top := TOPS.get(dtype):
            bias = vectors.min(1, keepdims=True) + f32(0)
            scale = (vectors.max(1, keepdims=True) - bias) / f32(top)
            scale = np.maximum(scale, np.finfo(f32).tiny)
            codes = np.minimum(np.rint((vectors - bias) / scale), top).astype(np.uint8)
            if dtype == "int4":
                codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
                codes = codes[:, ::2] | codes[:, 1::2] << 4
            columns, largest = [scale, bias, codes], scale * f32(top) + bias
        else:
            columns = [largest := vectors.astype(jnp.dtype(dtype))]
        fits = np.isfinite(vectors).all(1) & np.isfinite(largest).all(1)
    data = np.hstack([each.view(np.uint8) for each in (ids[:, None], *columns)])
    return np.pad(data, [(0, 0), (0, -data.shape[1] % 4)]).view(np.uint32), fits


def awkward(rng, count, features):
    """`count` float32 vectors of each of several kinds, of which some cannot be stored."""
    shape = count, features

    def words(high):
        return rng.integers(high, size=shape, dtype=np.uint32)

    def nudged(values, most=2):
        steps = rng.integers(-most, most + 1, shape, np.int32)
        return (values.astype(f32).view(np.int32) + steps * (values != 0)).view(f32)

    def powers(low, high):
        return 2.0 ** rng.integers(low, high, (count, 1))

    def ties(top, scale):
        """Each row spans the codes, and its other elements lie at or beside a midpoint."""
        rows = nudged((rng.integers(top, size=shape) + 0.5) * scale.astype(f32))
        rows[:, :1], rows[:, -1:] = 0, top * scale.astype(f32)
        return rows

    signs, normal = words(2) << 31, rng.standard_normal(shape)
    edges = [0, 1e-45, 2.0**-126, 2.0**-64, 2.0**-25, 2.0**-14, 1, 65520, 3.39617e38, 3.4028235e38]
    with np.errstate(all="ignore"):
        kinds = [
            normal,
            normal * powers(-150, 128),
            normal * powers(-135, -115),  # The scale is near the smallest possible.
            normal * 2.0 ** rng.integers(-150, -50, shape),
            (1 + normal * powers(-26, -15)) * powers(-149, 127),  # Nearly constant.
            np.broadcast_to(normal[:, :1] * powers(-149, 127), shape),
            rng.uniform(-1, 1, shape) * powers(126, 129),
            signs.view(f32),
            (signs | words(2**23) >> words(24)).view(f32),  # Denormals.
            words(2**32).view(f32),
            (signs | words(2**16) << 15).view(f32),  # Ties of bfloat16.
            (signs | words(42 << 11) + (101 << 11) << 12).view(f32),  # Ties of float16.
            (signs | nudged(rng.choice(edges, shape), 1).view(np.uint32)).view(f32),
            *(ties(top, powers(-130, 120)) for top in TOPS.values()),
            *(ties(top, powers(-130, 120) * (1 + rng.random((count, 1)))) for top in TOPS.values()),
        ]
        return np.concatenate([kind.astype(f32) for kind in kinds])
