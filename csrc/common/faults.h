// What to tell the user about each fault.
#pragma once

#include "common/layout.h"

namespace jzch {

inline const char* Explain(uint32_t fault) {
  switch (fault) {
    case kWrongState:
      return "the optimizer state does not belong to this table at this step. Keep the state that "
             "tx.update returns, and save and restore it together with the table. To start a new "
             "optimizer on a trained table, call tx.init after restoring the table. Optimizers "
             "that take turns on one table each need shared=True.";
    case kWrongRule:
      return "the optimizer state was made by another optimizer. Call init of the one in use.";
    case kLostCount:
      return "the optimizer's count is behind its per-row state, so it was lost, reset or has "
             "overflowed. Restore the whole optimizer state, count included.";
    case kBadDecay:
      return "adagradw needs 0 <= learning_rate * weight_decay < 1 at every step.";
    case kBadRate:
      return "the learning rate is negative or not finite at this step. Check its schedule.";
    case kNotFetched:
      return "an id was not fetched. This table is the cache of a store, which may hold the id. "
             "Call tier.fetch with all the ids of a batch before each step, lookup, insert or "
             "remove. If the table was donated, restore a checkpoint.";
    case kOnlyCache:
      return "jzch.prune cannot see the rows that a tier's store holds. Restore a checkpoint into "
             "a plain table to prune it, or fetch ids and use jzch.remove.";
    case kIncomplete:
      return "a tiered table is only the cache of a store, so it cannot be searched or sampled. "
             "Use jzch.serving.freeze(table, tier=tier), which has every id.";
    case kBadTime:
      return "a time (now) or a duration (idle) is negative, or is 2**32 or more. jit cuts "
             "integers "
             "to int32, so pass seconds and not milliseconds, and from 2**31 on pass np.uint32.";
    case kBadVector:
      return "jzch.insert got a vector with a NaN or an infinity. Outside jit, the error names its "
             "id.";
    case kNoCounts:
      return "min_touches would remove ids that were imported without their counts, however much "
             "they were trained. Prune by idle alone.";
    case kMisplaced:
      return "a table lies on other shards than its placement says, as after Orbax's own restore "
             "of a run with another placement or number of devices. Open that checkpoint with "
             "jzch.checkpoint.restore, which moves the tables.";
    default:
      return "the table's bookkeeping is corrupt, or of a format that this version cannot read. "
             "A cast or an average of a table's arrays, as in nnx.EMA, ruins its ids: leave tables "
             "out of it. Restore a checkpoint, or upgrade jzch.";
  }
}

}  // namespace jzch
