"""Semi-synchronous training: the next batch's lookups overlap this batch's dense work."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jzch import _trees
from jzch._grad import _autodiff, _jaxprs
from jzch._grad._autodiff import Traced
from jzch._grad._replay import Saved
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids
from jzch._ops import _fused
from jzch._ops._sparse_grad import merge_tokens, sparse_grad, summed_over_replicas

__all__ = ["Carry", "SemiSync", "semi_sync"]


class Carry(NamedTuple):
    """A batch that has been looked up but not yet trained on.

    It is a pytree. Save it with the parameters.

    Attributes:
        batch: The batch, as it was given.
        lookups: The result and the ids of each lookup that `embed` made.
    """

    batch: Any
    lookups: list[Any]


@dataclasses.dataclass(frozen=True)
class SemiSync:
    """A semi-synchronous training step. Make one with `semi_sync`."""

    _embed: Callable[[Any, Any], Any]
    _loss: Callable[[Any, Any, Any], Any]
    _tx: optax.GradientTransformation
    _has_aux: bool

    def init(self, params: Any, first_batch: Any) -> Carry:
        """Looks up `first_batch` in `params`, and returns the first `Carry`."""

        def is_ids(node: Any) -> bool:
            return isinstance(node, Ids | Bags | FeatureBatch)

        leaves, skeleton = _trees.parted(params)

        def look_up(leaves: list[Any], batch: Any) -> Carry:
            # `embed` may compute on the host, so only the ids are traced. It gets the batch's other
            # leaves as the caller gave them.
            given = jax.tree.map(
                lambda own, traced: traced if is_ids(own) else own,
                first_batch,
                batch,
                is_leaf=is_ids,
            )
            return self._look_up(skeleton.filled(leaves), given)[0]._replace(batch=batch)

        # Compile the lookup as a step would, so that the carry has the shardings that a step
        # returns. Arrays that `embed` closes over are passed as arguments, since they may span
        # processes.
        args = (
            leaves,
            jax.tree.map(
                lambda node: node if is_ids(node) else jnp.asarray(node),
                first_batch,
                is_leaf=is_ids,
            ),
        )
        traced, shapes = jax.make_jaxpr(look_up, return_shape=True)(*args)
        jaxpr, constants = _jaxprs.opened(traced)
        run = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr))
        carry = jax.tree.unflatten(
            jax.tree.structure(shapes), run(constants, *jax.tree.leaves(args))
        )
        # Return copies, because a step donates the carry, which would delete the caller's arrays.
        return jax.tree.map(jnp.array, carry)

    def step(
        self, params: Any, opt_state: Any, carry: Carry, next_batch: Any, **extra: Any
    ) -> tuple[Any, Any, Carry, Any]:
        """Looks up `next_batch`, then trains on the carry's batch.

        Wrap this method in `jax.jit`, and donate its first three arguments.

        Args:
            params, opt_state: Any tree with tables, and its optimizer's state.
            carry: The result of `init`, or the carry that the previous step returned.
            next_batch: Any pytree that `embed` and `loss` take.
            **extra: Keyword arguments for the optimizer's update. The update trains on the carry's
                batch, so `now` should be the time of that batch and not of `next_batch`.

        Returns:
            The params, the optimizer's state, the carry, and the loss of the batch trained on.
        """
        following, tokens = self._look_up(params, next_batch)
        params, opt_state, value = self._train(params, opt_state, carry, tokens, extra)
        return params, opt_state, following, value

    def flush(
        self, params: Any, opt_state: Any, carry: Carry, **extra: Any
    ) -> tuple[Any, Any, Any]:
        """Trains on the last batch, which is the carry's.

        Args:
            params, opt_state, carry, extra: As in `step`.

        Returns:
            The params, the optimizer's state and the loss.
        """
        return self._train(params, opt_state, carry, [], extra)

    def _trace(self, params: Any, batch: Any) -> Traced:
        # Checkpoints store a carry as each feature's own sums and ids, so lookups are not fused.
        with _fused.turned_off():
            traced = Traced(lambda params: self._embed(params, batch), params, "jzch.pipeline")
        if traced.returns_a_table:
            raise TypeError(
                "embed returns a table, which would get no gradient. Read it from params."
            )
        return traced

    def _look_up(self, params: Any, batch: Any) -> tuple[Carry, list[jax.Array]]:
        traced = self._trace(params, batch)
        if not traced.sites:
            raise ValueError(
                "embed(params, batch) looks nothing up, so there is nothing to overlap."
            )
        _, records = traced.run(traced.dense, [None] * len(traced.sites))
        saved = [Saved(record.output, record.batch) for record in records]
        return Carry(batch, saved), [record.token for record in records]

    def _train(
        self, params: Any, opt_state: Any, carry: Carry, tokens: list[jax.Array], extra: Any
    ) -> tuple[Any, Any, Any]:
        if not isinstance(carry, Carry):
            raise TypeError(
                f"The carry must come from init or step, but is {type(carry).__name__}."
            )
        traced = self._trace(params, carry.batch)
        shapes = [jnp.shape(saved.output) for saved in carry.lookups]
        if shapes != [site.probe.shape for site in traced.sites]:
            raise ValueError("This carry does not fit `embed`. Make a new one with init.")
        trained = [n for n, site in enumerate(traced.sites) if site.table is not None]
        used: set[int] = set()

        # `embed` runs again with the current dense parameters, and the saved results replace its
        # lookups. The gradient is keyed by the saved ids, so it is correct even if their rows have
        # gone to other ids since.
        def total(both: tuple[Any, list[jax.Array]]) -> Any:
            params, outputs = both
            lookups = list(carry.lookups)
            for n, output in zip(trained, _autodiff.watch(outputs, used), strict=True):
                lookups[n] = lookups[n]._replace(output=output)
            nodes = _trees.flatten(params).nodes
            embedded, _ = traced.run({i: nodes[i] for i in traced.dense}, lookups)
            return self._loss(params, embedded, carry.batch)

        outputs = [carry.lookups[n].output for n in trained]
        value, (grads, cotangents) = _autodiff.value_and_grad(total, self._has_aux)(
            (params, outputs)
        )
        nodes = traced.flat.tree.flatten_up_to(grads)
        for i in traced.flat.tables:
            own = [
                (k, n) for k, n in enumerate(trained) if traced.sites[n].table == i and k in used
            ]
            parts = [traced.sites[n].kind(cotangents[k], carry.lookups[n].batch) for k, n in own]
            sources, width = [traced.sites[n].source for _, n in own], nodes[i]._features
            saved = sparse_grad(parts, merge_tokens(tokens), traced.spec(i), width, sources)
            nodes[i] += summed_over_replicas(saved, traced.tables[i].weights)
        updates, opt_state = self._tx.update(
            traced.flat.tree.unflatten(nodes), opt_state, params, **extra
        )
        pairs = zip(traced.flat.nodes, traced.flat.tree.flatten_up_to(updates), strict=True)
        new = (old if change is None else optax.apply_updates(old, change) for old, change in pairs)
        return traced.flat.tree.unflatten(new), opt_state, value


def semi_sync(
    embed: Callable[[Any, Any], Any],
    loss: Callable[[Any, Any, Any], Any],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
) -> SemiSync:
    """Makes a step that issues the next batch's lookups, and their exchange, before its update.

    Embeddings are one update old. Dense parameters are current, including those that `embed` uses.
    Eviction is safe: an id that loses its row between its lookup and its update starts again from
    its initial vector, and the id that took the row is unaffected.

    Args:
        embed: `embed(params, batch)` makes the lookups, and returns any pytree. It may include rows
            from `jzch.locate`, which are as old as the embeddings.
        loss: `loss(params, embedded, batch)` returns a scalar, or (scalar, aux).
        tx: The optimizer of `params`.
        has_aux: Whether the loss returns aux too. The steps then give (loss, aux).

    Returns:
        A `jzch.pipeline.SemiSync`.

    Examples:
        The second loss is still that of the initial vector, which was read before the first update.

        >>> table = jzch.Table.create(100, 2, init=jzch.init.zeros())
        >>> tx, ids = jzch.optim.sgd(0.5), jzch.ids([7])
        >>> pipe = jzch.pipeline.semi_sync(jzch.lookup, lambda _, vectors, ids: vectors.sum(), tx)
        >>> step = jax.jit(pipe.step, donate_argnums=(0, 1, 2))
        >>> opt_state, carry = tx.init(table), pipe.init(table, ids)
        >>> for _ in range(3):
        ...     table, opt_state, carry, loss = step(table, opt_state, carry, ids)
        ...     print(loss)
        0.0
        0.0
        -1.0
    """
    _autodiff.check_has_aux(has_aux)
    return SemiSync(embed, loss, tx, has_aux)
