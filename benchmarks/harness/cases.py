"""The races between jzch and its peers, by name, with their targets."""

import math
from dataclasses import dataclass, field, replace

from gpu.models import CASES as MODELS
from gpu.models import Model

from harness.workloads import Tables, Workload


@dataclass(frozen=True)
class Case:
    """One workload. `peers` has the least speed that jzch should reach against each, or None."""

    tables: Tables
    workload: Workload
    peers: dict[str, float | None] = field(hash=False)
    ours: str = "jzch"
    steps: int = 8  # The steps in one turn.
    most_turns: int | None = None

    def small(self) -> "Case":
        """Return a version that shows in seconds whether the benchmark works."""
        return replace(self, tables=self.tables.small(), workload=self.workload.small())


def fbgemms(target: float | None = None) -> dict[str, float | None]:
    return {"fbgemm": None, "fbgemm_sharded": target}


def collection(model: Model) -> Case:
    """A model of the GPU benchmark, with an eighth of its batch and of its largest tables' rows."""
    most = max(table.rows for table in model.tables) // 8
    capacities = tuple(math.ceil(min(table.rows, most) / STANDARD.load) for table in model.tables)
    widths, sizes = zip(*((table.width, table.length) for table in model.tables), strict=True)
    tables = Tables(capacities, widths, rule=str(model.rule))
    work = Workload(model.zipf, model.examples // 8, sizes, model.jagged, batch_count=8)
    return Case(tables, work, fbgemms(1.5), ours="jzch_collection", steps=4)


LAWS = {"zipf": Workload(zipf=1.05), "uniform": Workload(zipf=0.0)}
STANDARD = Tables()

# The distinct values of the 26 categorical features in Criteo's Kaggle data, cut off at 2**20.
CRITEO = (
    *(1460, 583, 2**20, 2**20, 305, 24, 12517, 633, 3, 93145, 5683, 2**20, 3194),
    *(27, 14992, 2**20, 10, 5652, 2173, 4, 2**20, 18, 15, 286181, 105, 142572),
)

CASES = {
    "step-zipf": Case(STANDARD, LAWS["zipf"], fbgemms(2.0)),
    "step-uniform": Case(STANDARD, LAWS["uniform"], fbgemms(2.0)),
    "step-cached": Case(STANDARD, Workload(zipf=0.0, among=200), fbgemms()),
    **{
        f"onecore-{law}": Case(STANDARD, work, {"fbgemm_one_core": 2.0}, ours="jzch_one_core")
        for law, work in LAWS.items()
    },
    **{
        f"width{width}-{law}": Case(Tables(widths=(width,)), work, fbgemms())
        for width in (16, 128)
        for law, work in LAWS.items()
    },
    **{
        f"unpooled-{law}": Case(STANDARD, replace(work, bags=2**17, bag_sizes=(1,)), fbgemms())
        for law, work in LAWS.items()
    },
    "features": Case(
        Tables(CRITEO, (16,) * len(CRITEO)),
        Workload(zipf=1.05, bags=4096, bag_sizes=(1,) * len(CRITEO)),
        fbgemms(1.5),
        ours="jzch_collection",
    ),
    **{
        f"collection-{name}": collection(MODELS[name])
        for name in ("one_hot_16", "one_hot_128", "pooled_128", "mixed_jagged", "mlperf")
    },
    # A turn is one of TorchRec's periods of eviction.
    "full": Case(
        Tables(load=1.0),
        Workload(zipf=1.05, new=0.1),
        {"torchrec": 5.0},
        most_turns=7,
    ),
    **{
        f"lookup-{size}": Case(
            STANDARD,
            Workload(zipf=1.05, bags=size, bag_sizes=(1,), train=False, batch_count=1024),
            {"fbgemm": None},
            steps=256,
        )
        for size in (1, 4, 16, 64, 256, 1024)
    },
    **{f"floor-{law}": Case(STANDARD, work, {"floor": None}) for law, work in LAWS.items()},
    **{
        f"gather-{law}": Case(STANDARD, replace(work, train=False), {"floor": None})
        for law, work in LAWS.items()
    },
    **{
        f"jax-{law}": Case(
            STANDARD, work, {"jax_scatter": None, "optax_dense": None}, steps=3, most_turns=3
        )
        for law, work in LAWS.items()
    },
    **{
        f"portable-{law}": Case(
            STANDARD,
            work,
            {"jax_scatter": 1 / 4, "optax_dense": 1.0},
            ours="jzch_jax",
            steps=3,
            most_turns=5,
        )
        for law, work in LAWS.items()
    },
    **{
        f"frozen-{law}": Case(
            STANDARD,
            replace(work, train=False),
            {"fbgemm_int8": 1.5, "jzch": 1.5},
            ours="jzch_frozen",
        )
        for law, work in LAWS.items()
    },
    **{
        f"perrow-{law}": Case(STANDARD, work, {"jzch_adagrad": 0.33}, ours="jzch_per_row")
        for law, work in LAWS.items()
    },
    **{
        f"shared-{law}": Case(STANDARD, work, {"jzch_adagrad": None}, ours="jzch_shared")
        for law, work in LAWS.items()
    },
}
