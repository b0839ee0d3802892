"""All that jzch assumes of JAX's programs: primitives' names and parameters."""

import enum
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad


class Effect(enum.Enum):
    """What an equation does with a table's weights."""

    CALL = enum.auto()
    REMAT = enum.auto()
    SCAN = enum.auto()
    COND = enum.auto()  # Its first operand chooses among its bodies, which take the rest.
    IDENTITY = enum.auto()  # Its results are its first operands.
    STOP = enum.auto()
    OTHER = enum.auto()


_EFFECTS = {
    "jit": Effect.CALL,
    "closed_call": Effect.CALL,
    "eval_jaxpr": Effect.CALL,
    "remat2": Effect.REMAT,
    "scan": Effect.SCAN,
    "cond": Effect.COND,
    "stop_gradient": Effect.STOP,
}
_IDENTITIES = {
    "convert_element_type",
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
}


def effect_of(eqn: Any) -> Effect:
    pairs = zip(eqn.invars, eqn.outvars, strict=False)
    if eqn.primitive.name in _IDENTITIES and all(a.aval.dtype == b.aval.dtype for a, b in pairs):
        return Effect.IDENTITY
    return _EFFECTS.get(eqn.primitive.name, Effect.OTHER)


def opened(traced: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it was closed."""
    return getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())


def hoisted(traced: Any) -> tuple[Any, list[Any]]:
    """For `evaluate_off_mesh`: the program with its constants as arguments, and the constants."""
    jaxpr, consts = opened(traced)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return SimpleNamespace(
        constvars=[], invars=inputs, eqns=jaxpr.eqns, outvars=jaxpr.outvars
    ), list(consts)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def bodies(eqn: Any) -> list[Any]:
    values = [v for p in eqn.params.values() for v in (p if isinstance(p, tuple) else (p,))]
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """Runs an equation as it is."""
    scope = str(eqn.source_info.name_stack) or eqn.primitive.name
    with eqn.ctx.manager, jax.named_scope(scope):
        out = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


class Remat(NamedTuple):
    policy: Any
    prevent_cse: bool


def remat_of(eqn: Any) -> Remat:
    return Remat(eqn.params["policy"], bool(eqn.params["prevent_cse"]))


class Scan(NamedTuple):
    """Its operands are `fixed` ones, `carried` ones, and the rest. `options` are `lax.scan`'s."""

    fixed: int
    carried: int
    options: dict[str, Any]

    def stacked(self, aval: Any) -> Any:
        """The type of a value of the body, over all the steps."""
        return core.unmapped_aval(self.options["length"], 0, aval)


def scan_of(eqn: Any) -> Scan:
    inner, _ = opened(eqn.params["jaxpr"])

    # JAX releases describe the operands differently, but only the scanned ones lose a dimension.
    def whole(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

    carried = whole(eqn.outvars, inner.outvars)
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    return Scan(whole(eqn.invars, inner.invars) - carried, carried, options)


def zeros(aval: Any) -> jax.Array:
    return ad.instantiate_zeros(ad.Zero(aval))


def evaluate_off_mesh(traced: Any, *inputs: Any) -> list[Any]:
    """Runs a jaxpr as if it had been traced on no mesh.

    Its types remember the mesh of what it closed over, and `shard_map` refuses any but its own.
    """
    jaxpr, consts = opened(traced)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def values_of(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if is_literal(atom) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        if effect_of(eqn) is Effect.CALL or eqn.primitive.name == "custom_jvp_call":
            outputs = evaluate_off_mesh(*bodies(eqn), *values_of(eqn.invars))
        else:
            placed = {k: None for k, v in eqn.params.items() if isinstance(v, jax.NamedSharding)}
            outputs = bind(eqn.replace(params=eqn.params | placed), values_of(eqn.invars))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return values_of(jaxpr.outvars)
