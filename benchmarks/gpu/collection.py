"""jzch's cases on a collection, with a table for each feature."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jzch
import jzch.linen
from gpu.models import Model
from gpu.reference import check_step
from gpu.steps import Call, Trainer, check_held, ids_of, keys_of
from gpu.workload import Batch, Rows, Workload, vectors
from jzch._base._mesh import always_exchange

Bind = Callable[[Any], Any]  # Given the parameters, returns the collection, ready to call.
FILL_BLOCK = 2**17  # A call fills this many rows of every table.


def by_name(values: Any) -> dict[str, Any]:
    """Keys the values by table name. The names sort in the order of the tables."""
    return {f"feature{index:03}": value for index, value in enumerate(values)}


def configs(model: Model) -> dict[str, jzch.TableConfig]:
    options = {"dtype": model.table_dtype, "init": jzch.init.zeros()}
    return by_name(jzch.TableConfig(table.rows, table.width, **options) for table in model.tables)


def step(bind: Bind, tx: Any, params: Any, state: Any, inputs: Any, cotangent: Any) -> Any:
    def loss(params: Any) -> Any:
        output = bind(params)(inputs, concatenate=True)
        return jnp.sum(output * cotangent), output

    (_, output), grads = jzch.value_and_grad(loss, has_aux=True)(params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, output


def exchanging_step(*arguments: Any) -> Any:
    """The step of a mesh, on one device. It does all the exchange's work, but moves no byte."""
    mesh = jax.sharding.Mesh(jax.devices()[:1], "shards")
    with always_exchange(True), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return step(*arguments)


def filled(work: Workload, bind: Bind, params: Any, bag: tuple[int, ...]) -> Any:
    """Gives every id its initial vector, by a step of SGD from zero in all the tables at once.

    `bag` is the shape of one example's id: (1,) for features with a combiner, and otherwise ().
    """
    tx, sizes = jzch.optim.sgd(1.0), [table.rows for table in work.model.tables]

    @jax.jit(donate_argnums=(0, 1))
    def fill(params: Any, state: Any, ids: jzch.Ids, rows: Any, digits: Any) -> Any:
        own = (jzch.where(rows < size, ids, None).reshape(-1, *bag) for size in sizes)
        cotangent = -vectors(digits, rows).astype(work.model.output_dtype)
        return step(bind, tx, params, state, by_name(own), cotangent)[:2]

    block, state = min(FILL_BLOCK, max(sizes)), tx.init(params)
    digits = jax.device_put(work.initial_digits)
    for start in range(0, max(sizes), block):
        rows = np.arange(start, start + block, dtype=np.int32)
        params, state = fill(params, state, ids_of(rows), rows, digits)
    check_held(params, sum(sizes))
    return params


def reader(bind: Bind, bag: tuple[int, ...]) -> Callable[[Any, Rows], jax.Array]:
    """A function from the parameters and rows [tables, n] to their vectors, [n, sum of widths]."""
    read = jax.jit(lambda params, ids: bind(params)(by_name(ids), concatenate=True))
    return lambda params, rows: read(params, ids_of(rows.reshape(*rows.shape, *bag)))


def _inputs(model: Model, batch: Batch) -> Any:
    if not model.jagged:
        return jzch.batch(by_name(keys_of(own).reshape(model.examples, -1) for own in batch.rows))
    pad_to = by_name(len(own) + model.padding for own in batch.rows)
    return jzch.batch(by_name(map(keys_of, batch.rows)), by_name(batch.lengths), pad_to)


def training(work: Workload, step: Callable[..., Any] = step) -> Call:
    """Checks one step, and returns the function to time."""
    model, tables = work.model, configs(work.model)
    features = {name: jzch.Feature(name, "sum") for name in tables}
    module = jzch.linen.EmbedCollection(tables, features, dtype=model.output_dtype)

    def bind(params: Any) -> Any:
        return partial(module.apply, params)

    params = filled(work, bind, module.init(jax.random.key(0), {}), bag=(1,))
    batches, read = [_inputs(model, batch) for batch in work.batches], reader(bind, bag=(1,))
    trainer = Trainer(work, partial(step, bind), params, batches)
    check_step(
        work,
        work.batches[0],
        lambda examples: trainer(0)[examples],
        lambda rows: read(trainer.params, rows),
    )
    return trainer
