"""All that jzch assumes of JAX's programs: primitives' names and parameters."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import ad

_SAVED = "jzch_read"


class Effect(enum.Enum):
    """What an equation does with a table's weights."""

    CALL = enum.auto()
    REMAT = enum.auto()
    SCAN = enum.auto()
    COND = enum.auto()  # The first operand chooses a branch, which takes the other operands.
    IDENTITY = enum.auto()  # Its results are its first operands.
    STOP = enum.auto()
    SWAP = enum.auto()  # It writes its second operand to the first, which is a reference.
    OTHER = enum.auto()


_EFFECTS = {
    "jit": Effect.CALL,
    "closed_call": Effect.CALL,
    "eval_jaxpr": Effect.CALL,
    "remat2": Effect.REMAT,
    "RematTraced": Effect.REMAT,
    "scan": Effect.SCAN,
    "Scan3": Effect.SCAN,  # This scan has no carry: its body closes over references.
    "swap": Effect.SWAP,
    "cond": Effect.COND,
    "stop_gradient": Effect.STOP,
}
_IDENTITIES = {
    "CheckpointName",
    "convert_element_type",
    "copy",
    "device_put",
    "get",
    "name",
    "new_ref",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
}


def name_of(eqn: Any) -> str:
    """Returns the name of an equation's operation.

    With `jax_remat3` or `jax_scan3`, one primitive stands for many operations, and the class of its
    `_prim` parameter says which.
    """
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name


def _params(eqn: Any) -> dict[str, Any]:
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def effect_of(eqn: Any) -> Effect:
    pairs = zip(eqn.invars, eqn.outvars, strict=False)
    if name_of(eqn) in _IDENTITIES and all(_form(a) == _form(b) for a, b in pairs):
        return Effect.IDENTITY
    return _EFFECTS.get(name_of(eqn), Effect.OTHER)


def _form(atom: Any) -> Any:
    return getattr(atom.aval, "shape", None), getattr(atom.aval, "dtype", None)


def opened(traced: Any) -> tuple[Any, Sequence[Any]]:
    """Returns a jaxpr and its constants, whether or not it was closed."""
    return getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())


def hoisted(traced: Any) -> tuple[Any, list[Any]]:
    """Turns a jaxpr's constants into arguments, for `evaluate_off_mesh`.

    It returns the new program and the constants.
    """
    jaxpr, consts = opened(traced)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return SimpleNamespace(
        constvars=[], invars=inputs, eqns=jaxpr.eqns, outvars=jaxpr.outvars
    ), list(consts)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def bodies(eqn: Any) -> list[Any]:
    values = [v for p in _params(eqn).values() for v in (p if isinstance(p, tuple) else (p,))]
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


@contextlib.contextmanager
def context_of(eqn: Any, default_scope: str) -> Iterator[None]:
    """Gives the code that is traced inside the equation's context, and its name in a profile."""
    with eqn.ctx.manager, jax.named_scope(str(eqn.source_info.name_stack) or default_scope):
        yield


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """Runs an equation as it is."""
    with context_of(eqn, eqn.primitive.name):
        out = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def rematted(function: Any, eqn: Any, primitives: Sequence[Any]) -> Any:
    """Wraps `function` in `jax.checkpoint`, with the settings of `eqn`.

    The policy also saves the results of `primitives`, and the arrays that `saved` has marked.
    """
    policy, policies = _params(eqn)["policy"], jax.checkpoint_policies
    saves: Any
    if _remat_knows_names():
        own = policies.save_only_these_names(_SAVED)
        saves = own if policy is None else policies.save_from_both_policies(own, policy)
    elif _remat3():  # Here `jax.checkpoint` would give the table a dense tangent.
        return function
    else:

        def saves(other: Any, *args: Any, **params: Any) -> Any:
            return other in primitives or (policy is not None and policy(other, *args, **params))

    prevent_cse = bool(_params(eqn).get("prevent_cse", True))
    return jax.checkpoint(function, prevent_cse=prevent_cse, policy=saves)


def saved(arrays: list[Any]) -> list[Any]:
    return checkpoint_name(arrays, _SAVED) if _remat_knows_names() else arrays


def _remat_knows_names() -> bool:
    return _remat3() and jax.__version_info__ >= (0, 12)


def _remat3() -> bool:
    return bool(getattr(jax.config, "jax_remat3", True))  # The flag will go when it is the default.


class Scan(NamedTuple):
    """The positions of a scan's carried and scanned operands. The carry comes first in its results.

    `options` are keyword arguments for `lax.scan`.
    """

    carried: range
    scanned: list[int]
    options: dict[str, Any]

    def stacked(self, aval: Any) -> Any:
        """Returns the type of a value of the body, once it is stacked over all the steps."""
        return core.unmapped_aval(self.options["length"], 0, aval)


def scan_of(eqn: Any) -> Scan:
    inner, _ = opened(_params(eqn)["jaxpr"])

    # JAX releases describe the operands differently, but only the scanned ones lose a dimension.
    def cut(outside: Sequence[Any], inside: Sequence[Any]) -> list[int]:
        pairs = enumerate(zip(outside, inside, strict=True))
        return [n for n, (a, b) in pairs if a.aval.ndim != b.aval.ndim]

    scanned = cut(eqn.invars, inner.invars)
    carried = len(eqn.outvars) - len(cut(eqn.outvars, inner.outvars))
    unscanned = len(eqn.invars) - len(scanned)
    options = {name: _params(eqn)[name] for name in ("length", "reverse", "unroll")}
    return Scan(range(unscanned - carried, unscanned), scanned, options)


def zeros(aval: Any) -> jax.Array:
    return ad.instantiate_zeros(ad.Zero(aval))


def evaluate_off_mesh(traced: Any, *inputs: Any) -> list[Any]:
    """Runs a jaxpr as if it had been traced on no mesh.

    A jaxpr's types record the mesh of the arrays that it closed over, and `shard_map` refuses any
    mesh but its own.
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
