"""The cases of the GPU benchmark: each one's tables, batch and optimizer."""

from dataclasses import dataclass, replace

# MLPerf's DLRM-DCNv2 on Criteo 1TB: each table's rows, and the ids in each of its bags.
MLPERF = (
    *((40_000_000, 3), (39_060, 2), (17_295, 1), (7_424, 2), (20_265, 6), (3, 1), (7_122, 1)),
    *((1_543, 1), (63, 1), (40_000_000, 7), (3_067_956, 3), (405_282, 8), (10, 1), (2_209, 6)),
    *((11_938, 9), (155, 5), (4, 1), (976, 1), (14, 1), (40_000_000, 12), (40_000_000, 100)),
    *((40_000_000, 27), (590_152, 10), (12_973, 3), (108, 1), (36, 1)),
)


@dataclass(frozen=True)
class Table:
    """A table in which every id has a row, and the one feature that reads it."""

    rows: int
    width: int
    length: int = 1  # The ids in a bag, or their mean if the bags are jagged.


@dataclass(frozen=True)
class Model:
    tables: tuple[Table, ...]
    examples: int
    rule: str | None = "rowwise_adagrad"  # A name in jzch.optim, or None for no update.
    jagged: bool = False
    padding: int = 0  # Missing ids after each jagged feature's last bag.
    table_dtype: str = "float32"
    output_dtype: str = "float32"
    memory: str = "device"
    zipf: float = 1.05
    parts: int = 1  # Each of these parts of a batch is drawn from its own part of the rows.

    def shrunk(self) -> "Model":
        """Up to four of the tables, with fewer rows, and a smaller batch."""
        tables = tuple(replace(each, rows=max(each.rows >> 10, 3)) for each in self.tables[:28:7])
        return replace(self, tables=tables, examples=self.examples >> 8)


def _alike(*widths: int, length: int = 1) -> tuple[Table, ...]:
    return tuple(Table(2**19, width, length) for width in widths)


_one = Model((Table(2**24, 128),), 2**20, parts=10)
_few = replace(_one, examples=8192, rule="sgd")
_pooled = Model(_alike(*[128] * 26, length=8), 16384)
_mixed = _alike(*[16] * 7, *[32] * 7, *[64] * 6, *[128] * 6, length=16)
_mlperf = Model(tuple(Table(min(rows, 2**21), 128, length) for rows, length in MLPERF), 8192)
_small_tables = tuple(Table(5000 * (1 + n % 8), 32, 1 + n % 4) for n in range(100))

# They run in this order. The DLRM's time depends on the host, so it comes before any profiling.
CASES = {
    "dlrm": Model(_alike(*[128] * 26), 8192),
    "one_hot_16": Model(_alike(*[16] * 26), 32768, "sgd"),
    "one_hot_128": Model(_alike(*[128] * 26), 8192),
    "pooled_128": _pooled,
    "pooled_128_exchange": _pooled,
    "mixed_jagged": Model(_mixed, 8192, jagged=True),
    "mlperf": _mlperf,
    "mlperf_exchange": _mlperf,
    "mlperf_bf16": replace(_mlperf, output_dtype="bfloat16"),
    "odd_widths": Model(_alike(*[24, 48, 96, 256] * 4, length=20), 2048, jagged=True, padding=3000),
    "many_tables": Model(_small_tables, 4096),
    "sgd": replace(_one, rule="sgd"),
    "host": replace(_one, rule="sgd", memory="host"),
    "adagrad": _one,
    "adagrad_bf16": replace(_one, table_dtype="bfloat16", output_dtype="bfloat16"),
    "adam": replace(_one, rule="adam"),
    "lookup": replace(_one, rule=None),
    "locate": replace(_one, rule=None, zipf=0.0),  # Uniform ids, so that the cache helps least.
    "turnover": replace(_one, rule="sgd"),
    **dict.fromkeys(["top_k", "top_k_one"], Model((Table(2**23, 128),), 256, rule=None)),
    **dict.fromkeys(["freeze", "refresh"], Model((Table(2**22, 128),), 256, None)),
    "captured": _few,
    "uncaptured": _few,
}
