"""The kernels in plain JAX operations, for any device: no custom call, callback or 64-bit type.

They do what csrc/common does, a block of ids at a time, and files are named as its are. Here a row
is a pair of a segment and a row within it, since flattening a table may copy it on a TPU. These
kernels cannot raise: as on CUDA, a write that is refused records its fault in the table.
"""

from jzch._backend.jax._portable import Portable

__all__ = ["Portable"]
