"""The races between jzch and its peers, by name, with their targets."""

from dataclasses import dataclass, field, replace

from harness.workloads import Tables, Workload


@dataclass(frozen=True)
class Case:
    """One workload. `peers` has the least speed that jzch should reach against each, or None."""

    tables: Tables
    workload: Workload
    peers: dict[str, float | None] = field(hash=False)
    ours: str = "jzch"
    steps: int = 8  # In a turn.
    most_turns: int | None = None

    def small(self) -> "Case":
        """Return a version that shows in seconds whether the benchmark works."""
        return replace(self, tables=self.tables.small(), workload=self.workload.small())


def peers(
    release: float, fbgemm: float | None = None, sharded: float | None = None
) -> dict[str, float | None]:
    return {"release": release, "fbgemm": fbgemm, "fbgemm_sharded": sharded}


LAWS = {"zipf": Workload(zipf=1.05), "uniform": Workload(zipf=0.0)}
STANDARD = Tables()

# The distinct values of the 26 categorical features in Criteo's Kaggle data, cut off at 2**20.
CRITEO = (
    *(1460, 583, 2**20, 2**20, 305, 24, 12517, 633, 3, 93145, 5683, 2**20, 3194),
    *(27, 14992, 2**20, 10, 5652, 2173, 4, 2**20, 18, 15, 286181, 105, 142572),
)

CASES = {
    "step-zipf": Case(STANDARD, LAWS["zipf"], peers(2.0, 3.0, 1.75)),
    "step-uniform": Case(STANDARD, LAWS["uniform"], peers(2.0, 3.5, 1.75)),
    **{
        f"onecore-{law}": Case(STANDARD, work, {"fbgemm_one_core": 1.75}, ours="jzch_one_core")
        for law, work in LAWS.items()
    },
    **{
        f"width{width}-{law}": Case(Tables(features=width), work, peers(1.5))
        for width in (16, 128)
        for law, work in LAWS.items()
    },
    **{
        f"unpooled-{law}": Case(STANDARD, replace(work, bags=2**17, bag_size=1), peers(1.5))
        for law, work in LAWS.items()
    },
    "features": Case(
        Tables(CRITEO, features=16),
        Workload(zipf=1.05, bags=4096, bag_size=1),
        {"release_collection": None, "fbgemm": None, "fbgemm_sharded": 1.5},
        ours="jzch_collection",
    ),
    # A turn is one of TorchRec's periods of eviction.
    "full": Case(
        Tables(load=1.0),
        Workload(zipf=1.05, new=0.1),
        {"release": 1.5, "torchrec": 5.0},
        most_turns=7,
    ),
    **{
        f"lookup-{size}": Case(
            STANDARD,
            Workload(zipf=1.05, bags=size, bag_size=1, train=False, batch_count=1024),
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
}
