"""Collections in NNX and Linen trees change placement and capacity through a checkpoint."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from support.harness import (
    assert_same_bits,
)
from support.runs import KEYS, MODEL_TX, batches, nnx_run, split

import jzch
from jzch.checkpoint import restore, save


def counts(table):
    return [n for name, n in jzch.stats(table).items() if name not in ("capacity", "load")]


def configs(placement):
    return {
        "user": jzch.TableConfig(100, 4, placement=placement, segments=8),
        "item": jzch.TableConfig(100, 4, placement=placement, segments=8),
    }


class Towers(nn.Module):
    placement: str
    devices: int

    @nn.compact
    def __call__(self, ids):
        tables = jzch.linen.EmbedCollection(
            configs(self.placement),
            sharding=split(self.devices),
            devices_per_host=self.devices // 2 or 1,
        )
        return tables({"user": ids, "item": ids}), self.param("bias", nn.initializers.zeros, (4,))


def linen_state(placement, devices):
    model = Towers(placement, devices)
    params = jax.jit(model.init)(jax.random.key(devices), jzch.ids([1]))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=MODEL_TX)


@jax.jit
def linen_step(state, ids, cotangent):
    def loss(params):
        found, bias = state.apply_fn({"params": params}, ids)
        return ((found["user"] - found["item"]) * cotangent).sum() + ((bias - 1) ** 2).sum()

    return state.apply_gradients(grads=jzch.value_and_grad(loss)(state.params)[1])


@pytest.mark.slow
def test_table_row_wise_goes_to_row_wise_and_back_in_a_train_state(tmp_path):
    def go(state, steps):
        for ids, cotangent in batches(steps):
            state = linen_step(state, jzch.ids(ids), cotangent)
        return state

    def result(state):
        module = jzch.linen.EmbedCollection(configs("row_wise"))
        tables = [module.table(state.params["EmbedCollection_0"], name) for name in module.tables]
        assert jzch.stats(tables[0]).evicted
        rest = state.step, state.params["bias"], state.opt_state.dense[0].mu["bias"]
        return [(*jzch.items(t), counts(t)) for t in tables], rest

    def shards_with_ids(state):
        [stack] = nn.unbox(state.params["EmbedCollection_0"]).values()
        module = jzch.linen.EmbedCollection(configs("row_wise"))
        user = module.table(state.params["EmbedCollection_0"], "user")
        rows = np.asarray(jzch.locate(user, jzch.ids(KEYS)))
        return len(set(rows[rows >= 0] * 4 // stack.rows))

    hosted, spread = linen_state("table_row_wise", 4), linen_state("row_wise", 4)
    first = go(hosted, range(12))
    save(tmp_path / "hosted", first)
    second = go(restore(tmp_path / "hosted", spread), range(12, 15))
    save(tmp_path / "spread", second)
    third = go(restore(tmp_path / "spread", hosted), range(15, 18))
    assert [shards_with_ids(state) for state in (first, second, third)] == [2, 4, 2]
    assert_same_bits(result(third), result(go(first, range(12, 18))))
    # Linen boxes only sharded tables, so the paths differ on one device.
    alone = restore(tmp_path / "spread", jax.eval_shape(lambda: linen_state("row_wise", 1)))
    assert_same_bits(result(alone), result(second))


@nnx.jit
def nnx_step(model, optimizer, ids, cotangent):
    def loss(model):
        found = model({"user": ids, "item": ids})
        return ((found["user"] - found["item"]) * cotangent).sum()

    optimizer.update(model, jzch.nnx.value_and_grad(loss)(model)[1])


def test_one_table_of_an_nnx_collection_grows_while_the_other_keeps_its_victims(tmp_path):
    def go(run, steps):
        for ids, cotangent in batches(steps):
            nnx_step(*run, jzch.ids(ids), cotangent)

    def result(model, name):
        return *jzch.items(model.table(name)), counts(model.table(name))

    run = nnx_run(configs("row_wise"))
    go(run, range(12))
    save(tmp_path, nnx.state(run))
    tables = {**configs("row_wise"), "user": jzch.TableConfig(300, 4, segments=32)}
    grown = nnx_run(tables)
    nnx.update(grown, restore(tmp_path, nnx.state(grown)))
    graph, like = nnx.get_abstract_model(
        lambda: nnx_run(configs("table_wise"), 3)[0], split(3).mesh
    )
    served = nnx.merge(graph, restore(tmp_path, like))
    assert len(served.table("user").weights.sharding.device_set) == split(3).mesh.size
    for name in tables:
        assert_same_bits(result(grown[0], name), result(run[0], name))
        assert_same_bits(result(served, name), result(run[0], name))
    pure = nnx.as_pure(nnx.state(run))
    assert_same_bits(restore(tmp_path, pure), pure)
    go(run, range(12, 16))
    go(grown, range(12, 16))
    assert_same_bits(result(grown[0], "item"), result(run[0], "item"))
    assert jzch.stats(grown[0].table("user")).size > jzch.stats(run[0].table("user")).size


def test_a_stack_of_other_tables_is_refused(tmp_path):
    model, _ = nnx_run(configs("row_wise"))
    other, _ = nnx_run({"shop": configs("row_wise")["user"], "item": configs("row_wise")["item"]})
    save(tmp_path, nnx.state(model))
    with pytest.raises(ValueError, match=r"lacks \['shop'\].*rename=.*\['item', 'user'\]"):
        restore(tmp_path, nnx.state(other))
    with pytest.raises(ValueError, match=r"lacks \['shop'\]"):
        restore(tmp_path, other.table("item"))
