"""Asks Keras about its backend, its distribution, and the scope that a call runs in."""

import jax
import keras
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def check_backend() -> None:
    if (backend := keras.config.backend()) != "jax":
        raise RuntimeError(
            f"jzch.keras needs Keras' JAX backend, but the backend is {backend!r}. Set the "
            "environment variable KERAS_BACKEND=jax before Keras is imported."
        )
    if keras.config.is_nnx_enabled():
        raise RuntimeError(
            "jzch.keras does not work in Keras' NNX mode. Unset KERAS_NNX_ENABLED, or use jzch.nnx."
        )


def default_sharding() -> NamedSharding | None:
    """Splits rows over all the devices of the current `keras.distribution`, if there is one."""
    if (distribution := keras.distribution.distribution()) is None:
        return None
    mesh = distribution.device_mesh.backend_mesh
    return NamedSharding(mesh, P(mesh.axis_names))


def joins_processes() -> bool:
    """Whether each batch is made of the batches of several processes."""
    return keras.distribution.distribution() is not None and jax.process_count() > 1


def is_symbolic() -> bool:
    """Whether Keras is tracing only to find shapes."""
    with keras.SymbolicScope() as scope:
        return scope.original_scope is not None


def is_stateless() -> bool:
    """Whether Keras is tracing a step, or building a layer within a trace."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        return scope.original_scope is not None
