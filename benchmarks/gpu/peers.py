"""The GPU benchmark's peers, which are given row numbers and hash nothing.

Each checks one call of a case, and returns the function to time, as jzch's cases do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu.reference import check_step
from gpu.workload import BATCHES, BLOCK, LEARNING_RATE, Workload, vectors

Call = Callable[[int], Any]


def plain_jax(work: Workload) -> Call:
    """A dense array. The update is its own program, so that XLA copies no table."""
    import jax
    import jax.numpy as jnp

    size, examples, rule = work.model.tables[0].rows, work.model.examples, work.model.rule
    table = jax.jit(vectors)(work.initial_digits, jnp.arange(size))
    cotangent = jax.jit(vectors)(work.cotangent_digits, jnp.arange(examples))
    batches = jax.device_put([batch.rows[0] for batch in work.batches])
    gather = jax.jit(lambda table, rows: table[rows])

    def sgd(table: Any, state: Any, rows: Any, cotangent: Any) -> Any:
        return table.at[rows].add(-LEARNING_RATE * cotangent), state

    def adam(table: Any, state: Any, rows: Any, cotangent: Any) -> Any:
        first, second, count = state
        rows, inverse = jnp.unique(rows, return_inverse=True, size=examples, fill_value=size)
        gradient = jax.ops.segment_sum(cotangent, inverse, examples)
        m, v = 0.9 * first[rows] + 0.1 * gradient, 0.999 * second[rows] + 0.001 * gradient**2
        change = -LEARNING_RATE * m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
        # The padding's row is out of bounds, so its writes are dropped.
        state = first.at[rows].set(m), second.at[rows].set(v), count + 1
        return table.at[rows].add(change), state

    def call(number: int) -> Any:
        nonlocal table, state
        rows = batches[number % BATCHES]
        output = gather(table, rows)
        if rule:
            table, state = update(table, state, rows, cotangent)
        return output, table

    update = jax.jit(adam if rule == "adam" else sgd, donate_argnums=(0, 1))
    state: Any = ()
    if rule == "adam":
        state = jnp.zeros_like(table), jnp.zeros_like(table), jnp.ones((), jnp.float32)
    check_step(
        work,
        work.batches[0],
        lambda examples: gather(call(0)[0], examples),
        lambda rows: gather(table, rows[0]),
    )
    return call


def embedding_bag(work: Workload, device: str) -> Call:
    """EmbeddingBag(sparse=True) with one id a bag, under SGD or SparseAdam."""
    import torch

    (table,), rule = work.model.tables, work.model.rule
    weights = torch.empty(table.rows, table.width, device=device)
    bag = torch.nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum", sparse=True)
    batches = [torch.from_numpy(batch.rows[0]).to(device, torch.int64) for batch in work.batches]
    offsets = torch.arange(work.model.examples, device=device)
    optimizer = torch.optim.SparseAdam if rule == "adam" else torch.optim.SGD
    optimizer = optimizer(list(bag.parameters()), LEARNING_RATE)

    def forward(number: int) -> Any:
        return bag(batches[number % BATCHES], offsets)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return _torch_step(work, [bag.weight.detach()], forward, update)


def fbgemm(work: Workload, device: str) -> Call:
    """FBGEMM's table-batched embedding, tuned: no check of the bounds, and 32-bit row numbers."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    model, kind = work.model, tbe.SparseType
    place = tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA
    if device == "cpu":
        place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    rules = {"rowwise_adagrad": tbe.OptimType.EXACT_ROWWISE_ADAGRAD, "adam": tbe.OptimType.ADAM}
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.width, *place) for table in model.tables],
        optimizer=rules.get(str(model.rule), tbe.OptimType.EXACT_SGD),
        learning_rate=LEARNING_RATE,
        pooling_mode=tbe.PoolingMode.SUM if len(model.tables) > 1 else tbe.PoolingMode.NONE,
        # FBGEMM's 16-bit tables are float16, since it has none in bfloat16.
        weights_precision=kind.FP32 if model.table_dtype == "float32" else kind.FP16,
        output_dtype=kind.FP32 if model.output_dtype == "float32" else kind.BF16,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        embedding_table_index_type=torch.int32,
        embedding_table_offset_type=torch.int32,
    )
    batches = []
    for batch in work.batches:
        arrays = np.concatenate(batch.rows), np.append(0, np.cumsum(batch.lengths))
        batches.append([torch.from_numpy(each.astype(np.int32)).to(device) for each in arrays])

    def forward(number: int) -> Any:
        return module(*batches[number % BATCHES])

    # FBGEMM's backward pass applies the update.
    return _torch_step(work, module.split_embedding_weights(), forward, update=lambda: None)


def _torch_step(work: Workload, weights: list[Any], forward: Call, update: Any) -> Call:
    """Fills each table's `weights` in place, and checks a step of these parts."""
    import torch

    device, model = weights[0].device, work.model

    def tensor(array: Any) -> Any:
        return torch.from_numpy(array).to(device)

    def on_host(tensor: Any) -> Any:
        return tensor.float().cpu().numpy()

    digits = tensor(work.initial_digits)
    for table, columns in zip(weights, work.columns, strict=True):
        own = digits[:, columns].contiguous()
        for start in range(0, len(table), BLOCK):
            rows = torch.arange(start, min(start + BLOCK, len(table)), device=device)
            table[start : start + BLOCK] = vectors(own, rows)
    cotangent = vectors(tensor(work.cotangent_digits), torch.arange(model.examples, device=device))
    cotangent = cotangent.to(getattr(torch, model.output_dtype))

    def call(number: int) -> Any:
        with torch.set_grad_enabled(model.rule is not None):
            output = forward(number)
        if model.rule:
            output.backward(cotangent)
            update()
        return output

    def read(rows: Any) -> Any:
        pairs = zip(weights, tensor(rows).long(), strict=True)
        return on_host(torch.cat([table[own] for table, own in pairs], dim=1))

    check_step(
        work, work.batches[0], lambda some: on_host(call(0).detach()[tensor(some).long()]), read
    )
    return call
