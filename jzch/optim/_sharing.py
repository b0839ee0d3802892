"""Lets several optimizers, each with its own state, take turns on one table.

Two things tie an ordinary state to a table that it alone trains, and a shared state has neither:

- Its links must match the table's last update. Shared updates leave the table's lineage as it is,
  so a shared state fits the table at any later version, until an ordinary optimizer updates it.
- The first update after a row changes hands zeroes the row's state, but only for the optimizer that
  makes it. So each row of a shared state ends with two words that say which id it was kept for.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base._contract import Control, TableArrays, TableState
from jzch._base._format import Head, Link
from jzch._base._rules import OWNER_WORDS, PerRow, Rule, Shared
from jzch._ops._write import Step

_NO_RULE = np.uint32(2**31 - 1)


def taking_turn(step: Step, shared: Shared) -> Step:
    """Returns the step in the form in which the kernels take it from the table's only optimizer."""
    rule, control, heads, links = step.rule, step.control, step.table.heads, step.state.links
    if words := shared.words(step.table.features):
        if isinstance(rule, Rule) and rule.fault:
            control = control._replace(refusal=rule.fault(rule.decode(_typed(control))))
        rule = PerRow.of(0, words, _ForOwner(rule))
    # A state of another rule, or one that is ahead of its table, is left for the kernels to refuse.
    is_own = links[:, Link.RULE] == np.uint32(shared.number)
    links = _with(links, Link.RULE, jnp.where(is_own, np.uint32(rule.number), _NO_RULE))
    links = _with(links, Link.VERSION, jnp.maximum(links[:, Link.VERSION], heads[:, Head.VERSION]))
    state = step.state._replace(links=links)
    return dataclasses.replace(step, rule=rule, control=control, state=state)


def after_turn(
    arrays: TableArrays, state: TableState, heads: jax.Array, links: jax.Array
) -> tuple[TableArrays, TableState]:
    """Gives an update's results the lineage and the rule of the `heads` and `links` before it."""
    new = _with(state.links, Link.LINEAGE, links[:, Link.LINEAGE])
    return (
        arrays._replace(heads=_with(arrays.heads, Head.LINEAGE, heads[:, Head.LINEAGE])),
        state._replace(links=_with(new, Link.RULE, links[:, Link.RULE])),
    )


def _with(words: jax.Array, word: int, values: jax.Array) -> jax.Array:
    return jnp.where(np.arange(words.shape[1])[None] == word, values[:, None], words)


def _typed(control: Control) -> Control:
    return control._replace(step=jnp.uint32(control.step), rate=jnp.float32(control.rate))


@dataclasses.dataclass(frozen=True)
class _ForOwner:
    """A `PerRow.apply` that applies `rule`, from a state of zeros if the row's id has changed."""

    rule: Rule | PerRow

    def __call__(self, control: Any, w: Any, g: Any, words: Any, seeds: Any) -> tuple[Any, Any]:
        state, owners = words[:, :-OWNER_WORDS], words[:, -OWNER_WORDS:]
        state = jnp.where((owners == seeds).all(axis=1, keepdims=True), state, 0)
        if isinstance(self.rule, PerRow):
            w, state = self.rule.apply(control, w, g, state, seeds)
        else:
            w, state = self.rule.apply(_typed(control), w, g, state)
        return w, jnp.concatenate([state, seeds], axis=1)
