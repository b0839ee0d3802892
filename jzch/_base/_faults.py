"""The error message for each fault. csrc/common/faults.h has the same messages."""

from jzch._base._format import Fault

_CAUSES: dict[int, str] = {
    Fault.CORRUPT: "the table's bookkeeping is corrupt, or of a format that this version cannot "
    "read. A cast or an average of a table's arrays, as in nnx.EMA, ruins its ids: leave tables "
    "out of it. Restore a checkpoint, or upgrade jzch.",
    Fault.WRONG_STATE: "the optimizer state does not belong to this table at this step. Keep the "
    "state that tx.update returns, and save and restore it together with the table. To start a new "
    "optimizer on a trained table, call tx.init after restoring the table. Optimizers that take "
    "turns on one table each need shared=True.",
    Fault.WRONG_RULE: "the optimizer state was made by another optimizer. Call init of the one in "
    "use.",
    Fault.LOST_COUNT: "the optimizer's count is behind its per-row state, so it was lost, reset or "
    "has overflowed. Restore the whole optimizer state, count included.",
    Fault.BAD_DECAY: "adagradw needs 0 <= learning_rate * weight_decay < 1 at every step.",
    Fault.BAD_RATE: "the learning rate is negative or not finite at this step. Check its schedule.",
    Fault.NOT_FETCHED: "an id was not fetched. This table is the cache of a store, which may hold "
    "the id. Call tier.fetch with all the ids of a batch before each step, lookup, insert or "
    "remove. If the table was donated, restore a checkpoint.",
    Fault.ONLY_CACHE: "jzch.prune cannot see the rows that a tier's store holds. Restore a "
    "checkpoint into a plain table to prune it, or fetch ids and use jzch.remove.",
    Fault.INCOMPLETE: "a tiered table is only the cache of a store, so it cannot be searched or "
    "sampled. Use jzch.serving.freeze(table, tier=tier), which has every id.",
    Fault.BAD_TIME: "a time (now) or a duration (idle) is negative, or is 2**32 or more. jit cuts "
    "integers to int32, so pass seconds and not milliseconds, and from 2**31 on pass np.uint32.",
    Fault.BAD_VECTOR: "jzch.insert got a vector with a NaN or an infinity. Outside jit, the error "
    "names its id.",
    Fault.NO_COUNTS: "min_touches would remove ids that were imported without their counts, "
    "however much they were trained. Prune by idle alone.",
    Fault.MISPLACED: "a table lies on other shards than its placement says, as after Orbax's own "
    "restore of a run with another placement or number of devices. Open that checkpoint with "
    "jzch.checkpoint.restore, which moves the tables.",
}


def explain(fault: int) -> str:
    return _CAUSES.get(fault, _CAUSES[Fault.CORRUPT])
