"""Habits of JAX, optax and Flax. Each is a function of a twin `t`, and works on the dense one."""

import copy
import functools
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax import lax
from jax.flatten_util import ravel_pytree

from support.twins import WIDTH

P, tree_map = jax.P, jax.tree.map
MASK = np.array([True, False, False, True])


class Refused(NamedTuple):
    """A habit that raises an error with `words`, or under `jit` with `traced_words` if given."""

    words: str
    habit: object
    traced_words: str | None = None


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def floats(function, tree):
    return tree_map(lambda leaf: function(leaf) if is_float(leaf) else leaf, tree)


IDS = {
    "==": lambda t: t.x == t.ids([1, 5, 2, 2]),
    "!=": lambda t: t.x != t.ids([4, 2, 3, 5]),
    "== with broadcasting": lambda t: t.x[:, None] == t.ids(range(8))[None],
    "== one": lambda t: t.x == t.ids(2),
    "in": lambda t: (t.ids(5) in t.x, t.ids(4) in t.x),
    "isin": lambda t: jax.jit(t.lib.isin)(t.ids([[0, 1], [2, 7]]), t.x),
    "where": lambda t: jax.jit(t.lib.where)(MASK, t.x, t.ids(7)),
    "concatenate": lambda t: jax.jit(t.lib.concatenate)([t.x, t.ids([0])]),
    "index": lambda t: (t.x[-1], t.x[::-1], t.x[MASK], t.x[np.array([3, 0])], t.x[..., None]),
    "traced index": lambda t: jax.jit(lambda x, i: x[i])(t.x, jnp.array([3, 0, 9])),
    "len and iter": lambda t: (len(t.x), list(t.x), list(reversed(t.x))),
    "reshape": lambda t: t.x.reshape(2, -1),
    "copy": lambda t: (copy.deepcopy(t.x), pickle.loads(pickle.dumps(t.x))),
    "tree.map of a roll": lambda t: tree_map(lambda a: jnp.roll(a, 1), t.x),
    "tree.map of a shuffle": lambda t: tree_map(
        functools.partial(jax.random.permutation, jax.random.key(0)), t.x
    ),
    "vmap": lambda t: jax.vmap(lambda one: one == t.x)(t.x),
    "scan": lambda t: lax.scan(lambda last, one: (one, one == last), t.x[0], t.x),
    "!= 0": Refused("ids.present", lambda t: t.x != 0),
    "array ==": Refused("jzch.ids(value)", lambda t: np.arange(4) == t.x),
    "JAX array ==": Refused("jzch.ids(value)", lambda t: jnp.arange(4) == t.x),
    "number in": Refused("jzch.ids(value)", lambda t: 5 in t.x),
    ">= 0": Refused(".present", lambda t: t.x >= 0),
    "+": Refused(".to_numpy()", lambda t: t.x + 1),
    "%": Refused(".to_numpy()", lambda t: t.x % 3),
    "array *": Refused("jzch.where", lambda t: MASK * t.x),
    "np.asarray": Refused(".to_numpy()", lambda t: np.asarray(t.x)),
    "np.unique": Refused(".to_numpy()", lambda t: np.unique(t.x)),
    "np.isin": Refused("jzch.isin", lambda t: np.isin(t.x, t.x)),
    "np.array_equal": Refused(".to_numpy()", lambda t: np.array_equal(np.asarray(t.x), t.x)),
    "jnp.isin": Refused("jzch.isin", lambda t: jnp.isin(t.x, t.x)),
    "jnp.where": Refused("jzch.where", lambda t: jnp.where(MASK, t.x, t.x)),
    "jnp.concatenate": Refused("jzch.concatenate", lambda t: jnp.concatenate([t.x, t.x])),
    "jnp.stack": Refused("jzch.ids([a, b])", lambda t: jnp.stack([t.x, t.x])),
    "jnp.sort": Refused(".to_numpy()", lambda t: jnp.sort(t.x)),
    "tree.map of a cast": Refused(
        "jzch.ids", lambda t: t.lookup(t.table, tree_map(lambda a: a.astype(jnp.int32), t.x))
    ),
    "tree.map of a sum": Refused("jzch.ids", lambda t: tree_map(lambda a: a + 1, t.x) == t.x),
}


def pooled_in_turn(t, stacked):
    return lax.map(lambda bags: t.pool(t.table, bags), stacked)


BAGS = {
    "slice": lambda t: (t.bags()[1:3], t.bags()[::-2], t.bags()[2:2]),
    "traced slice": lambda t: jax.jit(lambda bags: bags[1:])(t.bags()),
    "mask and numbers": lambda t: (t.bags()[MASK], t.bags()[np.array([2, 2, 0])]),
    "split": lambda t: pooled_in_turn(t, t.bags().split(2)),
    "traced split": lambda t: jax.jit(lambda bags: pooled_in_turn(t, bags.split(4)))(t.bags()),
    "split in shard_map": lambda t: sharded(lambda b: t.pool(t.table, b[0]), P("d"), P("d"))(
        t.bags().split(2)
    ),
    "stack": lambda t: pooled_in_turn(t, tree_map(lambda a: np.stack([a, a]), t.bags())),
    "concatenate each leaf": lambda t: tree_map(lambda a: np.concatenate([a, a]), t.bags())[3:6],
    "copy": lambda t: (copy.deepcopy(t.bags()), pickle.loads(pickle.dumps(t.bags()))),
    "scale the floats": lambda t: floats(lambda a: 2 * a, t.bags()),
    "slice each leaf": Refused("bags.split(n)", lambda t: tree_map(lambda a: a[:2], t.bags())),
    "reverse each leaf": Refused("bags.split(n)", lambda t: tree_map(lambda a: a[::-1], t.bags())),
    "cast the floats": Refused(
        "jzch.bags", lambda t: floats(lambda a: a.astype(jnp.bfloat16), t.bags())
    ),
}


def gradient(t):
    return t.grad()["table"]


def weighted(t):
    return t.grad(lambda p: 1024 * jnp.sin(t.pool(p["table"], t.bags())).sum())


GRADIENTS = {
    "items": gradient,
    "items of bags": weighted,
    "* and /": lambda t: (gradient(t) * 3, 3 * gradient(t), np.float32(3) * gradient(t) / 7),
    "traced * and /": lambda t: jax.jit(lambda g, s: s * g / (s + 1))(gradient(t), 3),
    "+ and -": lambda t: (gradient(t) + weighted(t)["table"], gradient(t) - weighted(t)["table"]),
    "sum": lambda t: sum([gradient(t), -gradient(t), gradient(t)]),
    "divide the floats": lambda t: t.step(grads=floats(lambda g: g / 1024, weighted(t))),
    "widen the floats": lambda t: t.step(grads=floats(jnp.float32, weighted(t))),
    "start from zeros": lambda t: t.step(
        grads=t.accumulate([tree_map(jnp.zeros_like, t.grad()), t.grad()])
    ),
    "choose with cond": lambda t: lax.cond(False, lambda g: g, lambda g: 2 * g, gradient(t)),
    "copy": lambda t: (copy.deepcopy(gradient(t)), pickle.loads(pickle.dumps(gradient(t)))),
    "global_norm": lambda t: t.global_norm(t.grad()),
    "times a vector": Refused("one real number", lambda t: gradient(t) * np.ones(WIDTH)),
    "plus a number": Refused("jzch.items", lambda t: gradient(t) + 1.0),
    "**": Refused("jzch.optim.global_norm", lambda t: gradient(t) ** 2),
    "==": Refused("jzch.items", lambda t: gradient(t) == 0),
    "index": Refused("jzch.items", lambda t: gradient(t)[2]),
    "np.asarray": Refused("jzch.items", lambda t: np.asarray(gradient(t))),
    "jnp.linalg.norm": Refused("jzch.optim.global_norm", lambda t: jnp.linalg.norm(gradient(t))),
    "divide each leaf": Refused("jzch.optim.scale", lambda t: tree_map(lambda g: g / 2, t.grad())),
    "add each leaf": Refused("jzch.accumulate", lambda t: tree_map(jnp.add, t.grad(), t.grad())),
    "subtract from params": Refused(
        "jzch.optim.partition", lambda t: tree_map(lambda p, g: p - g, t.params, t.grad())
    ),
    "isfinite of each leaf": Refused(
        "jzch.optim.skip_nonfinite",
        lambda t: tree_map(lambda g: jnp.isfinite(g).all(), weighted(t)),
    ),
    "clip each leaf": Refused(
        "jzch.optim.per_row", lambda t: tree_map(lambda g: jnp.clip(g, -1, 1), t.grad())
    ),
    "ravel_pytree": Refused("jzch.items", lambda t: ravel_pytree(t.grad())[0]),
}


def through(dtype, tree):
    return tree_map(lambda a: a.astype(dtype).astype(a.dtype), tree)


def mean_of(*trees):
    return tree_map(lambda *each: jnp.mean(jnp.stack(each), 0).astype(each[0].dtype), *trees)


TABLES = {
    "copy": lambda t: (copy.deepcopy(t.table), pickle.loads(pickle.dumps(t.table))),
    "device_get": lambda t: jax.device_put(jax.device_get(t.table)),
    "cast the floats": lambda t: floats(lambda a: a.astype(jnp.bfloat16), t.table),
    "choose with where": lambda t: optax.tree.where(False, t.params, t.step()),
    "stack and take one": lambda t: tree_map(lambda a: jnp.stack([a, a])[1], t.table),
    "index": Refused("jzch.lookup", lambda t: t.table[t.x]),
    "jnp.take": Refused("jzch.lookup", lambda t: jnp.take(t.table, t.x, axis=0)),
    "@": Refused("jzch.items", lambda t: t.table @ jnp.ones(WIDTH)),
    "*": Refused("jzch.insert", lambda t: 0.5 * t.table),
    "==": Refused("jzch.items", lambda t: t.table == t.table),
    "iter": Refused("jzch.items", lambda t: list(t.table)),
    "np.asarray": Refused("jzch.items", lambda t: np.asarray(t.table)),
    "cast": Refused("casts", lambda t: optax.tree.cast(t.table, jnp.bfloat16)),
    "cast there and back": Refused("ruins its ids", lambda t: through(jnp.float32, t.table)),
    "through bfloat16": Refused("ruins its ids", lambda t: through(jnp.bfloat16, t.table)),
    "through float16": Refused("ruins its ids", lambda t: through(jnp.float16, t.table)),
    "average": Refused("ruins its ids", lambda t: mean_of(t.params, t.step())),
    "ravel_pytree": Refused("ruins its ids", lambda t: (r := ravel_pytree(t.table))[1](r[0])),
    "zeros_like": Refused("ruins its ids", lambda t: tree_map(jnp.zeros_like, t.table)),
    "incremental_update": Refused(
        "averages", lambda t: optax.incremental_update(t.step(), t.params, 0.1)
    ),
}


def sharded(function, in_specs, out_specs, **options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    each = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    return lambda *args: jax.device_get(jax.jit(each)(*args))


def data_parallel(t, grads_of, **options):
    def step(params, ids):
        return t.step(params=params, grads=grads_of(params, ids))

    return sharded(step, (P(), P("d")), P(), **options)(t.params, t.x)


def mean_loss_grads(t):
    return lambda *args: t.value_and_grad(lambda *a: lax.pmean(t.loss(*a), "d"))(*args)[1]


def two_stage_grads(t):
    def grads(params, ids):
        cotangent = jnp.cos(t.lookup(params["table"], ids))
        return {"table": t.lookup_grad(params["table"], ids, cotangent), "w": params["w"]}

    return grads


def one_table_a_device(t):
    def step(stacked, ids):
        params = tree_map(lambda a: a[0], stacked)
        new = t.step(params=params, grads=t.value_and_grad(t.loss)(params, ids)[1])
        return t.lookup(new["table"], t.ids(range(8)))

    return sharded(step, P("d"), P("d"))(tree_map(lambda a: jnp.stack([a, a]), t.params), t.x)


def scanned(t, params, carry_params=False):
    def body(carry, ids):
        own = carry[0] if carry_params else params
        return (carry[0], 0.5 * carry[1] + t.loss(own, ids)), None

    return lax.scan(body, (params if carry_params else None, 0.0), t.x.reshape(2, 2))[0][1]


def in_while(t, params):
    return lax.while_loop(lambda total: total == 0, lambda _: t.loss(params), 0.0)


def in_custom_vjp(t, params):
    loss = jax.custom_vjp(t.loss)
    loss.defvjp(lambda *args: jax.vjp(t.loss, *args), lambda pull, g: pull(g))
    return loss(params, t.x)


def only_dense(t, transform):
    return transform(lambda w: t.loss({"table": t.table, "w": w}))(jnp.ones(WIDTH))


TRANSFORMS = {
    "jit": lambda t: t.grad(jax.jit(t.loss)),
    "remat": lambda t: t.grad(jax.checkpoint(t.loss)),
    "remat with a policy": lambda t: t.grad(
        jax.checkpoint(t.loss, policy=jax.checkpoint_policies.dots_saveable)
    ),
    "scan": lambda t: t.grad(functools.partial(scanned, t)),
    "scan that carries the table": lambda t: t.grad(lambda p: scanned(t, p, True)),
    "scan in remat": lambda t: t.grad(jax.checkpoint(functools.partial(scanned, t))),
    "map": lambda t: t.grad(lambda p: lax.map(lambda one: t.loss(p, one), t.x).sum()),
    "fori_loop": lambda t: t.grad(lambda p: lax.fori_loop(0, 2, lambda _, s: s + t.loss(p), 0.0)),
    "vmap": lambda t: t.grad(lambda p: jax.vmap(t.loss, (None, 0))(p, t.x).sum()),
    "cond": lambda t: t.grad(lambda p: lax.cond(p["w"][0] > 0, t.loss, lambda _: 0.0, p)),
    "cond not taken": lambda t: t.grad(lambda p: lax.cond(p["w"][0] < 0, t.loss, lambda _: 0.0, p)),
    "named_call": lambda t: t.grad(jax.named_call(t.loss)),
    "stop_gradient": lambda t: t.grad(lambda p: t.loss(lax.stop_gradient(p))),
    "scale_gradient": lambda t: t.grad(
        lambda p: optax.scale_gradient(t.lookup(p["table"], t.x), -2.0).sum()
    ),
    "gradients by vmap": lambda t: t.accumulate(jax.vmap(lambda one: t.grad(None, one))(t.x)),
    "gradients by scan": lambda t: t.accumulate(lax.map(lambda one: t.grad(None, one), t.x)),
    "steps by scan": lambda t: lax.scan(lambda p, _: (t.step(params=p), None), t.params, length=2)[
        0
    ],
    "eval_shape": lambda t: jax.eval_shape(t.loss, t.params).ndim,
    "hessian of the dense part": lambda t: only_dense(t, jax.hessian),
    "gradient of bags' weights": lambda t: jax.grad(
        lambda s: jnp.sin(t.pool(t.table, floats(lambda a: s * a, t.bags()))).sum()
    )(2.0),
    "lookup in shard_map": lambda t: sharded(t.lookup, (P(), P("d")), P("d"))(t.table, t.x),
    "dense gradient in shard_map": lambda t: sharded(
        jax.grad(lambda w, table, ids: lax.psum(t.loss({"table": table, "w": w}, ids), "d")),
        (P(), P(), P("d")),
        P(),
    )(jnp.ones(WIDTH), t.table, t.x),
    "step in shard_map": lambda t: data_parallel(t, mean_loss_grads(t)),
    "step of a local loss in shard_map": lambda t: data_parallel(
        t, lambda *args: t.value_and_grad(t.loss)(*args)[1]
    ),
    "lookup_grad in shard_map": lambda t: data_parallel(t, two_stage_grads(t)),
    "a table on each device": one_table_a_device,
    "lookup in pmap": lambda t: jax.pmap(t.lookup, in_axes=(None, 0))(t.table, t.x.reshape(2, 2)),
    "step in an unchecked shard_map": lambda t: data_parallel(
        t, mean_loss_grads(t), check_vma=False
    ),
    "steps apart in pmap": lambda t: jax.pmap(
        lambda x: t.lookup(t.step(grads=t.grad(None, x))["table"], t.x)
    )(t.x[:2]),
    "pmean of gradients": Refused(
        "pmean the loss",
        lambda t: jax.pmap(lambda x: lax.pmean(t.grad(None, x), "d")["w"], "d")(t.x[:2]),
    ),
    "jax.grad": Refused(
        "grad requires real- or complex-valued", lambda t: jax.grad(t.loss)(t.params)
    ),
    "jacfwd": Refused("jacfwd requires real-valued", lambda t: jax.jacfwd(t.loss)(t.params)),
    "jax.grad with allow_int": Refused(
        "jzch.value_and_grad", lambda t: jax.grad(t.loss, allow_int=True)(t.params)
    ),
    "vjp": Refused("jzch.value_and_grad", lambda t: jax.vjp(t.loss, t.params)[0]),
    "linearize": Refused("jzch.value_and_grad", lambda t: jax.linearize(t.loss, t.params)[0]),
    "custom_vjp": Refused("jzch.lookup_grad", lambda t: t.grad(lambda p: in_custom_vjp(t, p))),
    "shard_map in the loss": Refused(
        "jzch.lookup_grad",
        lambda t: t.grad(
            lambda p: jax.shard_map(
                t.loss,
                mesh=jax.sharding.Mesh(np.array(jax.devices()[:1]), ("d",)),
                in_specs=P(),
                out_specs=P(),
            )(p)
        ),
    ),
    "while_loop": lambda t: in_while(t, t.params),
    "a penalty on each leaf": Refused(
        "weight_decay", lambda t: t.grad(lambda p: sum(jnp.sum(a**2) for a in jax.tree.leaves(p)))
    ),
    "vmap over tables": Refused(
        "jzch cannot vmap",
        lambda t: jax.vmap(t.loss)(tree_map(lambda a: jnp.stack([a, a]), t.params)),
    ),
    "vmap over steps": Refused(
        "loop or scan", lambda t: jax.vmap(lambda x: t.step(grads=t.grad(None, x))["w"])(t.x)
    ),
}


def before(make):
    return lambda t: t.step(optax.chain(make(), t.sgd()))


def after(make):
    return lambda t: t.step(optax.chain(t.sgd(), make()))


def poisoned(t, value, ids):
    """Steps under `skip_nonfinite`, with table gradients whose terms are multiples of `value`."""
    grads = t.grad(lambda p: value * t.lookup(p["table"], t.ids(ids)).sum())
    return t.step(t.skip_nonfinite(t.sgd(1e-37)), grads=grads | {"w": jnp.full(WIDTH, 1e37)})


PARTITION, FINAL = "jzch.optim.partition", "update is final"
OPTAX = {
    "scale": lambda t: t.step(optax.chain(t.scale(1 / 1024), t.sgd()), grads=weighted(t)),
    "clip_by_global_norm": lambda t: t.step(optax.chain(t.clip_by_global_norm(0.1), t.sgd())),
    "frozen": lambda t: t.step(t.frozen()),
    "skip a NaN": lambda t: poisoned(t, jnp.nan, [1, 2]),
    "skip duplicates that overflow": lambda t: poisoned(t, 2e38, [2, 2]),
    "keep large terms": lambda t: poisoned(t, 2e38, [1, 2]),
    "inject_hyperparams": lambda t: t.step(optax.inject_hyperparams(t.sgd)(0.25)),
    "named_chain": lambda t: t.step(optax.named_chain(("a", t.scale(2.0)), ("b", t.sgd()))),
    "identity before": before(optax.identity),
    "TrainState": lambda t: (
        TrainState.create(apply_fn=None, params=t.params, tx=t.sgd())
        .apply_gradients(grads=t.grad())
        .params
    ),
    "optax.adam": Refused(PARTITION, lambda t: t.step(optax.adam(0.1))),
    "optax.adamw": Refused(PARTITION, lambda t: t.step(optax.adamw(0.1))),
    "optax.adagrad": Refused(PARTITION, lambda t: t.step(optax.adagrad(0.1))),
    "optax.sgd": Refused(PARTITION, lambda t: t.step(optax.sgd(0.1))),
    "optax.set_to_zero": Refused("jzch.optim.frozen", lambda t: t.step(optax.set_to_zero())),
    "apply_updates of gradients": Refused(
        PARTITION, lambda t: optax.apply_updates(t.params, t.grad())
    ),
    "MultiSteps": Refused("accumulate=True", lambda t: t.step(optax.MultiSteps(t.sgd(), 1))),
    "apply_every": Refused("accumulate=True", before(lambda: optax.apply_every(1))),
    "apply_if_finite": Refused(
        "jzch.optim.skip_nonfinite", lambda t: t.step(optax.apply_if_finite(t.sgd(), 1))
    ),
    "optax's norm": Refused(
        "Cannot call abstract method real",
        lambda t: optax.tree.norm(t.grad()),
        "jzch.optim.global_norm",
    ),
    "optax's clip_by_global_norm": Refused(
        "Cannot call abstract method real",
        before(lambda: optax.clip_by_global_norm(0.1)),
        "jzch.optim.clip_by_global_norm",
    ),
    "optax.scale before": Refused("jzch.optim.scale", before(lambda: optax.scale(2.0))),
    "clip before": Refused("jzch.optim", before(lambda: optax.clip(0.1))),
    "zero_nans before": Refused("jzch.optim.per_row", before(optax.zero_nans)),
    "add_noise before": Refused("jzch.optim", before(lambda: optax.add_noise(0.1, 0.5, 0))),
    "decay before": Refused("jzch.optim", before(lambda: optax.add_decayed_weights(0.1))),
    "centralize before": Refused("jzch.optim", before(optax.centralize)),
    "trace before": Refused("jzch.optim", before(lambda: optax.trace(0.9))),
    "scale after": Refused(FINAL, after(lambda: optax.scale(2.0))),
    "clip after": Refused(FINAL, after(lambda: optax.clip(0.1))),
    "ema after": Refused(FINAL, after(lambda: optax.ema(0.9))),
    "nonnegative after": Refused(FINAL, after(optax.keep_params_nonnegative)),
    "set_to_zero after": Refused(FINAL, after(optax.set_to_zero)),
    "norm of the updates": Refused(
        FINAL,
        lambda t: optax.tree.norm(t.sgd().update(t.grad(), t.sgd().init(p := t.params), p)[0]),
    ),
    "optax.partition": Refused(
        "jzch.optim",
        lambda t: t.step(optax.partition({0: optax.adam(0.1)}, {"table": 0, "w": 0})),
    ),
    "optax.freeze": before(lambda: optax.freeze({"table": True, "w": False})),
    "microbatch": Refused(
        "accumulate=True",
        lambda t: optax.microbatch(lambda ids: t.grad(None, ids), 0, 2)(t.x),
    ),
    "projection": Refused(
        "ruins its ids",
        lambda t: optax.tree.cast_like(optax.projections.projection_l2_ball(t.params), t.params),
    ),
}


def averaged(t, **options):
    model = t.model()
    average = nnx.EMA(model, 0.5, **options)
    average.update(t.nnx_step(model) if not options else model)
    return average.apply_to(model)


def shared(t):
    model = t.model()
    model.other = model.embed
    return t.nnx_step(model, loss=lambda m: jnp.sin(m(t.x)).sum() + m.other(t.ids([0])).sum())


def in_place(t, transform):
    model = t.model()
    optimizer = nnx.Optimizer(model, t.sgd(), wrt=nnx.Param)
    transform(lambda *args: t.nnx_step(*args) and None)(model, optimizer)
    return model


def with_defaults(t, habit, **defaults):
    with nnx.var_defaults(**defaults):
        return habit(t, t.model())


def called(t, model):
    return model(t.x)


def step_on_plain_copies(t, model):
    """Takes a step as Flax advises for hijax and ref variables: on plain copies of them."""

    @jax.jit
    def step(model, optimizer):
        graph, params = nnx.split(model)
        loss = t.value_and_grad(lambda params: nnx.merge(graph, params)(t.x).sum())
        optimizer.update(model, loss(nnx.with_vars(params, hijax=False, ref=False))[1])

    step(model, nnx.Optimizer(model, t.sgd(), wrt=nnx.Param))
    return model(t.x)


def only_the_head(t):
    model, head = t.model(), nnx.PathContains("head")
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=head)
    optimizer.update(model, nnx.grad(lambda m: m(t.x).sum(), argnums=nnx.DiffState(0, head))(model))
    return model


def by_pure_dict(t):
    model = t.model()
    state = nnx.state(model)
    nnx.replace_by_pure_dict(state, nnx.to_pure_dict(nnx.state(t.nnx_step(t.model()))))
    nnx.update(model, state)
    return model


def linen_step(t, lift=lambda module: module):
    module, variables = t.linen()
    module = lift(module)
    loss = lambda variables: jnp.sin(module.apply(variables, t.x)).sum()  # noqa: E731
    return t.step(params=variables, grads=t.value_and_grad(loss)(variables)[1])


def lifted(transform):
    def lift(module):
        return transform(type(module))(*(getattr(module, f) for f in [*vars(module)][:2]))

    return lift


FLAX = {
    "Optimizer": lambda t: t.nnx_step(t.model()),
    "jit with donation": lambda t: in_place(t, functools.partial(nnx.jit, donate_argnums=(0, 1))),
    "clone": lambda t: (t.nnx_step(nnx.clone(model := t.model())), model),
    "deepcopy": lambda t: (t.nnx_step(copy.deepcopy(model := t.model())), model),
    "split and merge": lambda t: nnx.merge(*nnx.split(t.model())),
    "pure dict": by_pure_dict,
    "as a pytree": lambda t: jax.jit(lambda model: model(t.x))(t.model()),
    "a shared module": shared,
    "remat": lambda t: t.nnx_step(t.model(), loss=nnx.remat(lambda m: m(t.x).sum())),
    "vmap": lambda t: nnx.vmap(lambda m, one: m(one), in_axes=(None, 0))(t.model(), t.x),
    "scan": lambda t: t.nnx_step(
        t.model(),
        loss=lambda m: nnx.scan(lambda m, one: m(one), in_axes=(None, 0), out_axes=0)(m, t.x).sum(),
    ),
    "cond": lambda t: t.nnx_step(
        t.model(), loss=lambda m: nnx.cond(True, lambda m: m(t.x).sum(), lambda m: 0.0, m)
    ),
    "nnx.grad of the head": only_the_head,
    "EMA of the head": lambda t: averaged(t, only=nnx.PathContains("head")),
    **{
        f"{kind}=True, {habit.__name__}": Refused(
            f"{kind}=True", functools.partial(with_defaults, habit=habit, **{kind: True})
        )
        for kind, habit in [("hijax", called), ("ref", called), ("ref", step_on_plain_copies)]
    },
    "EMA": Refused("nnx.EMA", averaged),
    "EMA with x64": Refused("nnx.EMA", jax.enable_x64(True)(averaged)),
    "average": Refused("ruins its ids", lambda t: mean_of(t.model(), t.model())),
    "cast": Refused("casts", lambda t: tree_map(lambda a: a.astype(jnp.bfloat16), t.model())),
    "nnx.grad": Refused(
        "grad requires real- or complex-valued",
        lambda t: nnx.grad(lambda m: m(t.x).sum())(t.model()),
    ),
    "a stock optimizer": Refused(
        PARTITION,
        lambda t: t.nnx_step(m := t.model(), nnx.Optimizer(m, optax.adam(0.1), wrt=nnx.Param)),
    ),
    "an ensemble": Refused(
        "jzch cannot vmap",
        lambda t: nnx.vmap(lambda m: m(t.x))(tree_map(lambda a: jnp.stack([a, a]), t.model())),
    ),
    "Linen": linen_step,
    "Linen's remat": lambda t: linen_step(t, lifted(linen.remat)),
    "Linen's jit": lambda t: linen_step(t, lifted(linen.jit)),
}

GROUPS = {
    "ids": IDS,
    "bags": BAGS,
    "gradient": GRADIENTS,
    "table": TABLES,
    "transform": TRANSFORMS,
    "optax": OPTAX,
    "flax": FLAX,
}
HABITS = {f"{group}: {name}": each for group in GROUPS for name, each in GROUPS[group].items()}
