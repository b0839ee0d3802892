"""Gradients are read, scaled and judged by their sums for each id."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.harness import UNIT_SGD, apply, through_orbax, train
from support.meshes import LAYOUTS, ONE, WIDTH

import jzch

SKIPPING = jzch.optim.skip_nonfinite(UNIT_SGD)
IDS = [1, 2, 3, None, 4, 5, 6, 1]  # On a mesh, the duplicates are on different devices.


@pytest.mark.parametrize("layout", [ONE, LAYOUTS["4-set-mesh"]], ids=["one", "mesh"])
@pytest.mark.slow
def test_skip_nonfinite_judges_the_sums_of_present_ids(layout):
    cases = [
        ({3: np.nan}, 0),
        ({3: np.inf}, 0),
        ({0: 2e38, 1: 2e38}, 0),
        ({0: 2e38, 7: -2e38}, 0),
        ({0: 2e38, 7: 2e38}, 1),
        ({0: np.inf, 7: -np.inf}, 1),
        ({5: np.nan}, 1),
    ]
    with layout.context():
        table = layout.create(32)
        for values, skipped in cases:
            cotangent = np.ones((8, WIDTH), np.float32)
            cotangent[list(values), 1] = list(values.values())
            batch = layout.put((jzch.ids(IDS), cotangent))
            new, state = train(SKIPPING, table, SKIPPING.init(table), *batch)
            assert (state.skipped, jzch.optim.count(state)) == (skipped, 1 - skipped), values
            assert jzch.stats(new).size == (0 if skipped else 6)
            assert np.isfinite(jzch.items(new)[1]).all()


def test_skip_nonfinite_passes_over_an_empty_bag_and_sees_weights():
    table = jzch.Table.create(32, 1)
    for weight, gradient, skipped in [(1.0, 1e30, 0), (1e30, 1e30, 1)]:
        bags = jzch.bags([[1], []], weights=[[weight], []], pad_to=4)
        cotangent = np.array([[gradient], [np.nan]])
        assert train(SKIPPING, table, SKIPPING.init(table), bags, cotangent)[1].skipped == skipped


def test_a_loss_scale_is_undone_in_float16_too():
    params = {"table": jzch.Table.create(8, 1, init=jzch.init.zeros()), "w": jnp.float16(0)}
    grad = jzch.lookup_grad(params["table"], jzch.ids([1, 1]), np.full((2, 1), 2.0**30))
    tx = optax.chain(jzch.optim.scale(2.0**-26), jzch.optim.partition(UNIT_SGD, optax.sgd(1.0)))
    new, _ = apply(tx, params, tx.init(params), {"table": grad, "w": jnp.float16(2**15)})
    assert (jzch.items(new["table"])[1].item(), new["w"]) == (-32, -(2.0**-11))


def test_items_of_a_collection_s_gradient_go_by_name():
    configs = {
        "a": jzch.TableConfig(8, 2),
        "b": jzch.TableConfig(8, 2),
        "c": jzch.TableConfig(8, 1),
    }
    model = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))
    inputs = {"a": jzch.ids([2**63, 1, 1]), "b": jzch.ids([1, None]), "c": jzch.ids([9])}
    _, grads = jzch.nnx.value_and_grad(lambda m: sum(v.sum() for v in m(inputs).values()))(model)
    found = {name: [a.tolist() for a in jzch.items(grads, name=name)] for name in configs}
    assert found == {"a": [[1, 2**63], [[2, 2], [1, 1]]], "b": [[1], [[1, 1]]], "c": [[9], [[1]]]}
    for name in (None, "d"):
        with pytest.raises(ValueError, match=r"a `name` among \['.', '.', '.'\]"):
            jzch.items(grads, name=name)


def test_items_of_a_gradient_needs_one_on_the_host():
    table = jzch.Table.create(8, 1)

    def grad(ids):
        return jzch.lookup_grad(table, ids, jnp.ones((1, 1)))

    with pytest.raises(TypeError, match="return it from the jit"):
        jax.jit(lambda ids: jzch.items(grad(ids)))(jzch.ids([1]))
    with pytest.raises(ValueError, match=r"jzch\.accumulate"):
        jzch.items(jax.vmap(grad)(jzch.ids([[1], [2]])))


def test_lookup_grad_in_a_shard_map_is_that_of_one_device():
    def own(table, ids):
        return jax.tree.map(lambda a: a[None], jzch.lookup_grad(table, ids, jnp.ones((2, 1))))

    mesh, specs = LAYOUTS["2-unsharded-table"].mesh, (jax.P(), jax.P("x"))
    each = jax.jit(jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=jax.P("x")))
    grad = jzch.accumulate(each(jzch.Table.create(8, 1), jzch.ids([1, 2, 2, 3])))
    assert jzch.items(grad)[1].tolist() == [[1], [2], [1]]


def test_stock_orbax_saves_a_gradient(tmp_path):
    grad = jzch.lookup_grad(jzch.Table.create(8, 1), jzch.ids([2**63]), jnp.ones((1, 1)))
    restored = through_orbax(tmp_path / "saved", {"grad": grad}, {"grad": 0 * grad})
    assert [a.tolist() for a in jzch.items(restored["grad"])] == [[2**63], [[1]]]
