"""A dense embedding and a table behind one interface, so that one habit can be tried on both."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import jzch

ROWS, WIDTH = 8, 3
VECTORS = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
# The id of each dense row. Many share a 32-bit word, and a float32 holds none exactly.
KEYS = np.array([(n % 3 << 40) + (n // 3 << 28) + 2**63 + 5 for n in range(ROWS)], np.uint64)
LISTS = [[1], [2, 2], [3, 4, 5], []]
WEIGHTS = [[2.0], [0.5, 3.0], [1.0, -1.0, 4.0], []]


class Model(nnx.Module):
    def __init__(self, embed):
        self.embed, self.head = embed, nnx.Linear(WIDTH, 1, rngs=nnx.Rngs(1))

    def __call__(self, ids):
        return self.head(self.embed(ids))


class Twin:
    """The base of both twins. Its default ids have a duplicate, the hard case for a gradient."""

    @property
    def x(self):
        return self.ids([1, 2, 2, 5])

    @property
    def params(self):
        return {"table": self.table, "w": jnp.arange(1.0, WIDTH + 1)}

    def loss(self, params, ids=None):
        vectors = self.lookup(params["table"], self.x if ids is None else ids)
        return jnp.sum(jnp.sin(vectors) @ params["w"])

    def grad(self, loss=None, *args):
        return self.value_and_grad(loss or self.loss)(self.params, *args)[1]

    def step(self, tx=None, params=None, grads=None):
        tx, params = tx or self.sgd(), self.params if params is None else params
        grads = self.value_and_grad(self.loss)(params)[1] if grads is None else grads
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    def nnx_step(self, model, optimizer=None, loss=None):
        optimizer = optimizer or nnx.Optimizer(model, self.sgd(), wrt=nnx.Param)
        loss = loss or (lambda model: jnp.sin(model(self.x)).sum())
        optimizer.update(model, self.nnx_value_and_grad(loss)(model)[1])
        return model

    def seen(self, tree):
        """Returns the tree's numbers in the form that the dense twin has them."""
        nodes = (jzch.Table, jzch.SparseGrad, jzch.Ids, jzch.Bags, Padded, Model)
        leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nodes))
        return [np.asarray(self._seen(leaf), np.float64) for leaf in leaves]

    def _read(self, owner, vectors):
        """Raises the table's fault through `stats` if a lookup, unable to raise, gave all NaN."""
        if np.isnan(vectors).all():
            jzch.stats(owner)
        return vectors

    def _seen(self, node):
        if isinstance(node, Model):
            return self._read(node, node(self.ids(range(ROWS))))
        if isinstance(node, jzch.Bags | Padded):
            return self.pool(self.table, node)
        if isinstance(node, jzch.Table):
            return self._read(node, self.lookup(node, self.ids(range(ROWS))))
        if isinstance(node, jzch.SparseGrad):
            keys, sums = jzch.items(node)
            return (KEYS[:, None] == keys).astype(np.float32) @ sums
        if isinstance(node, jzch.Ids):
            matches = node.to_numpy()[..., None] == KEYS
            return np.where(matches.any(-1), matches.argmax(-1), -1)
        return node


@jax.tree_util.register_pytree_node_class
class Padded:
    """Dense bags: two arrays of [bags, longest]."""

    def __init__(self, rows, weights):
        self.rows, self.weights = rows, weights

    def __getitem__(self, index):
        return jax.tree.map(lambda array: array[index], self)

    def split(self, n):
        return jax.tree.map(lambda array: array.reshape(n, -1, array.shape[-1]), self)

    def tree_flatten(self):
        return (self.rows, self.weights), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


class Dense(Twin):
    lib = jnp
    value_and_grad = staticmethod(jax.value_and_grad)
    nnx_value_and_grad = staticmethod(nnx.value_and_grad)
    scale = staticmethod(optax.scale)
    global_norm = staticmethod(optax.tree.norm)
    clip_by_global_norm = staticmethod(optax.clip_by_global_norm)

    @property
    def table(self):
        return jnp.asarray(VECTORS)

    def ids(self, rows):
        return np.asarray(rows)

    def bags(self):
        padded = [[[*row, 0, 0, 0][:3] for row in rows] for rows in (LISTS, WEIGHTS)]
        return Padded(np.array(padded[0]), np.array(padded[1], np.float32))

    def lookup(self, table, ids):
        return table[ids]

    def pool(self, table, bags):
        return jnp.sum(table[bags.rows] * bags.weights[..., None], -2)

    def lookup_grad(self, table, ids, cotangent):
        return jax.vjp(lambda table: table[ids], table)[1](cotangent)[0]

    def insert(self, table, ids, vectors):
        return table.at[ids].set(vectors)

    def sgd(self, learning_rate=0.5):
        return optax.sgd(learning_rate)

    def frozen(self):
        return optax.selective_transform(self.sgd(), freeze_mask={"table": True, "w": False})

    def skip_nonfinite(self, tx):
        return optax.apply_if_finite(tx, 10)

    def accumulate(self, grads):
        if isinstance(grads, list):
            return jax.tree.map(lambda *each: sum(each), *grads)
        return jax.tree.map(lambda stacked: stacked.sum(0), grads)

    def model(self):
        return Model(nnx.Embed(ROWS, WIDTH, embedding_init=lambda *_: self.table, rngs=nnx.Rngs(0)))

    def linen(self):
        return linen.Embed(ROWS, WIDTH), {"params": {"embedding": self.table}}


class Sparse(Twin):
    lib = jzch
    value_and_grad = staticmethod(jzch.value_and_grad)
    nnx_value_and_grad = staticmethod(jzch.nnx.value_and_grad)
    scale = staticmethod(jzch.optim.scale)
    global_norm = staticmethod(jzch.optim.global_norm)
    clip_by_global_norm = staticmethod(jzch.optim.clip_by_global_norm)
    skip_nonfinite = staticmethod(jzch.optim.skip_nonfinite)
    lookup = pool = staticmethod(jzch.lookup)
    lookup_grad = staticmethod(jzch.lookup_grad)
    insert = staticmethod(jzch.insert)
    accumulate = staticmethod(jzch.accumulate)

    def __init__(self):
        self._table = jzch.insert(jzch.Table.create(64, WIDTH), self.ids(range(ROWS)), VECTORS)

    @property
    def table(self):
        return jax.tree.map(jnp.copy, self._table)

    def ids(self, rows):
        return jzch.ids(KEYS[np.asarray(rows)])

    def bags(self):
        return jzch.bags([KEYS[row] for row in LISTS], weights=WEIGHTS, pad_to=8)

    def sgd(self, learning_rate=0.5):
        return jzch.optim.partition(jzch.optim.sgd(learning_rate), optax.sgd(learning_rate))

    def frozen(self):
        return jzch.optim.partition(jzch.optim.frozen(), optax.sgd(0.5))

    def model(self):
        model = Model(jzch.nnx.Embed(64, WIDTH, rngs=nnx.Rngs(0)))
        model.embed.table = self.table
        return model

    def linen(self):
        return jzch.linen.Embed(64, WIDTH), {"params": {"table": self.table}}
