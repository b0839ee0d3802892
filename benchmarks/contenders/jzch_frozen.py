"""jzch's lookup in a table that is frozen to int8."""

from harness.workloads import Tables, Workload

import jzch
from contenders import jzch as live


class Contender(live.Contender):
    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        self._table = jzch.serving.freeze(self._table, "int8")

    def prepare(self, workload: Workload) -> None:
        self._load(workload, workload.batches(self.tables)[0])
