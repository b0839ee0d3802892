"""Compiles programs for an H100 that need not exist, and reads what XLA would run."""

import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import jzch
from jzch._in_place import _hlo
from jzch._in_place._report import InPlaceReport

DEVICELESS = bool(os.environ.get("JZCH_DEVICELESS"))  # `make cuda` sets it.


class Thunk(NamedTuple):
    """One operation of a compiled program."""

    kind: str
    within: tuple[str, ...]  # The kinds of those that hold it, outermost first.
    target: str  # Of a custom call.

    @property
    def captured(self) -> bool:
        return "kCommandBuffer" in self.within


class Program(NamedTuple):
    compiled: jax.stages.Compiled
    thunks: list[Thunk]
    in_place: InPlaceReport

    @property
    def calls(self) -> list[tuple[str, bool]]:
        """Each custom call's target, and whether a command buffer has it."""
        return [(thunk.target, thunk.captured) for thunk in self.thunks if thunk.target]


@functools.cache
def devices() -> Sequence[Any]:
    """Eight described H100s under `make cuda`, and otherwise the real devices."""
    if not DEVICELESS:
        return jax.devices()
    config = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x8").devices


def abstract_arguments(
    tx: Any,
    *batch: Any,
    features: int = 64,
    shape: tuple[int, ...] = (),
    axis: int = 0,
    memory: str = "device",
) -> Any:
    """A large table, its optimizer state and a batch, on one device or a mesh of this shape.

    The table is split over the mesh's last axis, and dimension `axis` of the batch over all.
    An array in host memory needs a mesh, if only of one device.
    """
    names = ("replicas", "shards")[2 - len(shape) :]

    def mesh(of: Sequence[Any]) -> Mesh:
        return Mesh(np.reshape(of[: math.prod(shape)], shape), names)

    def put(tree: Any, spec: P) -> Any:
        def leaf(array: Any) -> jax.ShapeDtypeStruct:
            sharding: Any = make_single_device_sharding(devices()[0])
            if shape:
                sharding = NamedSharding(mesh(devices()), spec if array.ndim else P())
            if getattr(array, "memory_space", None) == jax.memory.Space.Host:
                # A described device has no memories to name, but an abstract mesh takes any.
                abstract = sharding.mesh.abstract_mesh
                sharding = NamedSharding(abstract, spec, memory_kind="pinned_host")
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(leaf, tree)

    def described(make: Callable[..., Any], *args: Any) -> Any:
        """`eval_shape` alone would not say which memory an array is in."""
        traced, tree = jax.make_jaxpr(make, return_shape=True)(*args)
        return put(jax.tree.unflatten(jax.tree.structure(tree), traced.out_avals), P("shards"))

    rows = NamedSharding(mesh(jax.devices("cpu")), P("shards")) if shape else None
    table = described(lambda: jzch.Table.create(2**22, features, sharding=rows, memory=memory))
    state = described(tx.init, table)
    return table, state, *put(batch, P(*[None] * axis, names))


def compile_step(
    step: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Program:
    """Compiles `step(table, state, ...)` for a GPU, with the table and the state donated."""
    with tempfile.TemporaryDirectory() as folder:
        options = {**(options or {}), "xla_dump_to": folder}
        jitted = jax.jit(step, donate_argnums=(0, 1), compiler_options=options)
        compiled = jitted.lower(*arguments).compile()
        thunks = _read_thunks(Path(folder), _hlo.parse(compiled.as_text() or ""))
        return Program(compiled, thunks, jzch.check_in_place(jitted, *arguments))


def _read_thunks(folder: Path, module: _hlo.Module) -> list[Thunk]:
    changed = [*folder.glob("*thunk_sequence_after_thunk_passes.txt")]
    (dump,) = changed or folder.glob("*thunk_sequence.txt")
    (metadata,) = folder.glob("*thunk_metadata.txt")
    pairs = re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', metadata.read_text())
    names = {int(number): name for name, number in pairs}
    ops = {
        op.name: op for each in module.computations.values() for op in each.instructions.values()
    }

    def target(op: _hlo.Instruction) -> str:
        fused = (module.computations[name].instructions.values() for name in op.callees("calls"))
        return op.attribute("custom_call_target") + "".join(
            target(i) for each in fused for i in each
        )

    thunks: list[Thunk] = []
    outer: list[tuple[int, str]] = []
    name = ""
    for indent, number, kind in re.findall(r"^([ \t]*)(\d+): (k\w+)", dump.read_text(), re.M):
        outer = [each for each in outer if each[0] < len(indent)]
        name = names.get(int(number), name)  # What is inside a fusion goes by the fusion's name.
        called = target(ops[name]) if kind == "kCustomCall" else ""
        thunks.append(Thunk(kind, tuple(each[1] for each in outer), called))
        outer.append((len(indent), kind))
    return thunks
