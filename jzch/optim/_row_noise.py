"""Gives each row its own random numbers, although all the rows' states have the same key."""

import functools
from typing import Any

import jax

from jzch._base._checks import is_key
from jzch._grad import _jaxprs

_DRAWS = {"random_bits", "random_gamma"}


def draws(traced: Any) -> bool:
    """Whether a jaxpr draws random numbers."""
    return any(map(_draws, _jaxprs.opened(traced)[0].eqns))


def _draws(eqn: Any) -> bool:
    return _jaxprs.name_of(eqn) in _DRAWS or any(map(draws, _jaxprs.bodies(eqn)))


def evaluate_with_seed(traced: Any, seed: jax.Array, *inputs: Any) -> list[Any]:
    """Runs a jaxpr, and folds the words of `seed` into the key of each draw.

    Keys are found where a draw uses them, so a key may be typed or raw, and need not be in the
    state.
    """
    # Tracing again inlines the nested calls, which contain most draws.
    flat = jax.make_jaxpr(functools.partial(_jaxprs.evaluate_off_mesh, traced))(*inputs)
    jaxpr, consts = _jaxprs.opened(flat)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def values_of(atoms: Any) -> list[Any]:
        return [atom.val if _jaxprs.is_literal(atom) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = values_of(eqn.invars)
        outputs = _seeded(eqn, seed, operands) if _draws(eqn) else _jaxprs.bind(eqn, operands)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return values_of(jaxpr.outvars)


def _seeded(eqn: Any, seed: jax.Array, operands: list[Any]) -> list[Any]:
    if _jaxprs.effect_of(eqn) is _jaxprs.Effect.COND:
        branches = [functools.partial(evaluate_with_seed, body) for body in _jaxprs.bodies(eqn)]
        return list(jax.lax.switch(operands[0], branches, seed, *operands[1:]))
    if not any(map(is_key, operands)):
        raise TypeError(
            "jzch.optim.per_row cannot give each row its own noise, since this transformation "
            f"draws inside a `{_jaxprs.name_of(eqn)}` that takes no typed key. Make the key before "
            "it, with jax.random.key or jax.random.wrap_key_data."
        )
    return _jaxprs.bind(eqn, [_folded(each, seed) if is_key(each) else each for each in operands])


def _folded(keys: jax.Array, seed: jax.Array) -> jax.Array:
    if keys.ndim:
        return jax.vmap(_folded, (0, None))(keys, seed)
    return functools.reduce(jax.random.fold_in, seed, keys)
