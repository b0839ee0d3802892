"""The kernels in plain JAX operations, for any device: no custom call, callback or 64-bit type.

They do what csrc/common does, a block of ids at a time, and the files are named after its headers.
Here a row is addressed by its segment and its row within that segment, since flattening a table may
copy it on a TPU. These kernels cannot raise errors. As on CUDA, a refused write records its fault
in the table.
"""

from jzch._backend.jax._portable import Portable

__all__ = ["Portable"]
