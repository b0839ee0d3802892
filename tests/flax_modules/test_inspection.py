"""What a module shows of its tables, and what it says when one is copied."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from flax import nnx
from support.harness import UNIT_SGD

import jzch


class Model(nnx.Module):
    def __init__(self):
        rngs, zeros = nnx.Rngs(0), jzch.init.zeros()
        self.a = jzch.nnx.Embed(64, 1, embedding_init=zeros, rngs=rngs)
        self.b = jzch.nnx.EmbedBag(64, 1, eviction=jzch.evict.lfu(), rngs=rngs)
        configs = {"user": jzch.TableConfig(10, 2), "item": jzch.TableConfig(20, 2)}
        self.many = jzch.nnx.EmbedCollection(configs, rngs=rngs)


def test_assigning_another_module_s_table_warns_and_makes_a_copy_that_can_be_donated():
    model, one = Model(), jzch.ids([1])
    with pytest.warns(UserWarning, match="train apart. To share one") as caught:
        model.b.table = model.a.table
    assert [each.filename for each in caught] == [__file__]
    optimizer = nnx.Optimizer(model, jzch.optim.partition(UNIT_SGD), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, jzch.nnx.value_and_grad(loss)(model)[1])

    def loss(model):
        return (model.a(one) + 2 * model.b(one[None])).sum()

    step(model, optimizer)
    assert (model.a(one).item(), model.b(one[None]).item()) == (-1, -2)


def test_a_collection_warns_of_another_s_table():
    model, other = Model(), Model()
    with pytest.warns(UserWarning, match="train apart") as caught:
        model.many.set_table("user", other.many.table("user"))
    assert [each.filename for each in caught] == [__file__]


def test_a_module_s_own_table_a_changed_one_or_a_copy_gives_no_warning():
    model = Model()
    with warnings.catch_warnings(action="error"):
        model.a.table = model.a.table
        model.a.table = jzch.insert(model.a.table, jzch.ids([1]), np.ones((1, 1)))
        model.b.table = jax.tree.map(jnp.copy, model.a.table)
        model.many.set_table("user", model.many.table("user"))
    assert jzch.stats(model.b.table).size == 1


def test_stats_of_a_collection_a_model_and_linen_s_parameters():
    model = Model()
    before = jzch.stats(model)
    table = jzch.insert(model.many.table("item"), jzch.ids([1, 2]), np.ones((2, 2)))
    model.many.set_table("item", table)
    sizes = {name: (each.size, each.capacity) for name, each in jzch.stats(model.many).items()}
    assert sizes == {"item": (2, 20), "user": (0, 10)}
    new = {name: each.admitted for name, each in jzch.stats(model, since=before).items()}
    assert new == {"a.table": 0, "b.table": 0, "many.item": 2, "many.user": 0}

    assert list(jzch.stats({"m": model.a, "t": model.b.table})) == ["m.table", "t"]

    module = jzch.linen.EmbedCollection({"user": jzch.TableConfig(10, 2)})
    params = module.init(jax.random.key(0), {"user": jzch.ids([1])})["params"]
    assert {name: each.capacity for name, each in jzch.stats(params).items()} == {"user": 10}
    with pytest.raises(ValueError, match="`since` must have the tables"):
        jzch.stats(params, since=before)


@pytest.mark.parametrize("show", [repr, str, treescope.render_to_text])
def test_a_module_shows_its_settings_and_not_its_arrays(show):
    model = Model()
    assert all(words in show(model.b) for words in ("capacity=64", "features=1", "lfu"))
    assert all(words in show(model.many) for words in ("['item', 'user']", "[20, 10]"))
    assert not any(name in show(model) for name in ("slots", "heads", "sketch"))
