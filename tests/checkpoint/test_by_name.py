"""Tables come back by their names into a model that has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx
from support import ROOT
from support.changing import ADAM, WIDTH, Model, config, known, resume, start, train
from support.harness import OPTIMIZERS, apply, assert_same_bits
from support.harness import train as update
from support.marks import slow_except
from support.tiering import sharding_on

import jzch
from jzch._backend import use
from jzch.checkpoint import TableInfo, describe, restore, save
from jzch.tiers import HostStore, Tier

OLD = {"user": config(), "item": config(300), "shop": config()}
SAVED, LATER = range(5), range(5, 9)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The checkpoint, and its run."""
    run = train(start(OLD), OLD, SAVED)
    save(path := tmp_path_factory.mktemp("saved") / "run", nnx.state(run))
    return path, run


@pytest.fixture(scope="module")
def unchanged():
    return train(start(OLD), OLD, [*SAVED, *LATER])


@pytest.mark.slow
def test_from_four_devices_to_three_with_tables_added_dropped_and_renamed(
    unchanged, tmp_path, caplog
):
    save(tmp_path, nnx.state(train(start(OLD, 4), OLD, SAVED)))
    new = {"customer": config(), "item": config(300), "tag": config(5_000)}
    run = resume(tmp_path, start(new, 3, seed=1), "keep", {"user": "customer"})
    assert "['0.embed.tag']" in caplog.text
    assert jzch.stats(run[0].embed)["tag"].size == 0
    train(run, new, LATER, customer="user")
    assert_same_bits(known(run, "customer"), known(unchanged, "user"))
    assert_same_bits(known(run, "item"), known(unchanged, "item"))
    assert (jzch.optim.count(run[1]), run[0].bias[...]) == (9, unchanged[0].bias[...])
    assert 24 < jzch.stats(run[0].embed)["tag"].size <= 96


@pytest.mark.parametrize("backend", slow_except(["native"], ["native", "jax"]))
def test_full_tables_keep_their_victims_where_their_segments_keep_their_size(tmp_path, backend):
    full = dict.fromkeys("bcd", config(8, eviction=jzch.evict.lfu(3)))
    with use(backend):
        run = train(start(full), "bcd", SAVED, among=10_000)
        save(tmp_path, nnx.state(run))
        new = resume(tmp_path, start(dict.fromkeys("abz", full["b"])), "keep", {"c": "z"})
        train(run, "bcd", LATER, among=10_000)
        train(new, "abz", LATER, among=10_000, z="c")
    assert jzch.stats(new[0].embed)["z"].evicted > 50
    assert_same_bits((known(new, "b"), known(new, "z")), (known(run, "b"), known(run, "c")))


@pytest.mark.slow
def test_stacks_are_parted_and_joined_and_optimizers_regrouped(saved, unchanged, tmp_path):
    parted = OLD | {"item": config(300, stack="own")}
    by_name = {"user": ADAM, "shop": ADAM, "item": ADAM}
    run = train(resume(saved[0], start(parted, tx=by_name)), OLD, LATER[:2])
    save(tmp_path, nnx.state(run))
    run = train(resume(tmp_path, start(OLD)), OLD, LATER[2:])
    for name in OLD:
        assert_same_bits(known(run, name), known(unchanged, name))


def test_two_tables_swap_names(saved):
    run = resume(saved[0], start(OLD), rename={"embed.user": "embed.shop", "shop": "user"})
    assert_same_bits(known(run, "shop"), known(saved[1], "user"))
    assert_same_bits(known(run, "user"), known(saved[1], "shop"))


def test_a_part_is_restored_alone_and_reads_unseen_ids_as_it_did(saved):
    path, (model, _) = saved
    ids, bare = jzch.ids(np.arange(300) << 33), jzch.Table.create(500, WIDTH)
    expected = model.embed({"user": ids})["user"]
    tower = jzch.nnx.EmbedCollection({"user": config()}, rngs=nnx.Rngs(9))
    nnx.update(tower, restore(path, nnx.state(tower)))
    module = jzch.nnx.Embed(200, WIDTH, rngs=nnx.Rngs(9))
    nnx.update(module, restore(path, nnx.state(module), rename={"user": "table"}))
    linen = jzch.linen.EmbedCollection({"user": config()})
    params = restore(path, jax.eval_shape(linen.init, jax.random.key(0), {"user": ids})["params"])
    for found in (
        tower({"user": ids})["user"],
        module(ids),
        linen.apply({"params": params}, {"user": ids})["user"],
        jzch.lookup(restore(path, {"user": bare})["user"], ids),
        jzch.lookup(restore(path, bare, rename={"user": "table"}), ids),
    ):
        assert_same_bits(found, expected)
    with pytest.raises(ValueError, match=r"several parts.*'0.embed.item', '0.embed.shop'"):
        restore(path, bare)


def test_a_plain_table_is_renamed_with_its_state_and_a_new_one_takes_its_name(tmp_path):
    def create(*names):
        params = {name: jzch.Table.create(50, 1, seed=n) for n, name in enumerate(names)}
        return {"params": params, "state": ADAM.init(params), "new": np.ones(len(names))}

    run, ids = create("a"), jzch.ids([1, 2])
    grads = {"a": jzch.lookup_grad(run["params"]["a"], ids, np.ones((2, 1)))}
    updates, state = ADAM.update(grads, run["state"], run["params"])
    params = jax.tree.map(lambda old, new: old + new, run["params"], updates)
    save(tmp_path, {"params": params, "state": state})
    like = create("a", "b")
    new = restore(tmp_path, like, "keep", {"a": "b"})
    assert_same_bits(new["params"], {"a": like["params"]["a"], "b": params["a"]})
    assert_same_bits(new["state"].tables, {"a": like["state"].tables["a"], "b": state.tables["a"]})
    assert (new["state"].count, new["new"].tolist()) == (1, [1, 1])


@pytest.mark.slow
def test_a_kept_table_has_its_ids_and_an_abstract_one_starts_as_it_would_have(saved):
    tables, ids = OLD | {"tag": config()}, jzch.ids([7, 8])
    run = start(tables)
    initial = run[0].embed({"tag": ids})["tag"]
    abstract = nnx.eval_shape(lambda: start(tables))
    assert_same_bits(resume(saved[0], abstract, "keep")[0].embed({"tag": ids})["tag"], initial)
    train(abstract, tables, LATER[:1])

    train(run, tables, [0])
    before = known(run, "tag")
    assert_same_bits(known(resume(saved[0], run, "keep"), "tag"), before)
    with pytest.raises(ValueError, match="trained past the checkpoint's 5 steps"):
        resume(saved[0], train(run, tables, LATER), "keep")


def test_a_table_whose_state_was_not_saved_gets_a_new_one(tmp_path):
    table = jzch.Table.create(50, 1, seed=1)
    batch = jzch.ids([1, 2]), np.ones((2, 1))
    table, _ = update(ADAM, table, ADAM.init(table), *batch)
    save(tmp_path, {"table": table})
    like = {"table": (empty := jzch.Table.create(50, 1)), "state": ADAM.init(empty)}
    with pytest.raises(ValueError, match="the optimizer state of table"):
        restore(tmp_path, like)
    assert_same_bits(restore(tmp_path, like, "keep"), {"table": table, "state": ADAM.init(table)})


@pytest.mark.parametrize("capacity", [200, 900])
@pytest.mark.slow
def test_float32_restores_into_bfloat16_and_back(saved, tmp_path, capacity):
    halved = {"user": config(capacity, dtype=jnp.bfloat16), "item": config(300), "shop": config()}
    save(tmp_path, nnx.state(resume(saved[0], start(halved))))
    expected = known(saved[1], "user")
    keys, vectors = expected["items"]
    expected["items"] = keys, vectors.astype(jnp.bfloat16).astype(np.float32)
    assert_same_bits(known(resume(tmp_path, start(OLD)), "user"), expected)


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (OLD | {"tag": config()}, {}, r"lacks \['0.embed.tag'\]. Pass missing=.*rename="),
        (OLD | {"user": config(200, 4)}, {}, "'0.embed.user' was saved with 3 features"),
        ({"user": config(9)}, {}, "'0.embed.user' holds .* at least"),
        (OLD, {"rename": {"usr": "a"}}, r"\['usr'\], which name no table.*0.embed.user"),
        (OLD, {"rename": {"user": "a", "shop": "a"}}, "both '0.embed.shop' and '0.embed.user'"),
        (OLD, {"tx": OPTIMIZERS["sgd"]}, r"embed.\{item, shop, user\}' was saved by adam"),
        (OLD, {"missing": "skip"}, "missing must be"),
    ],
)
def test_errors_name_tables(saved, tables, options, message):
    options = dict(options)
    with pytest.raises(ValueError, match=message) as caught:
        resume(saved[0], start(tables, tx=options.pop("tx", ADAM)), **options)
    assert "stack_" not in str(caught.value)


def test_errors_of_a_save_name_tables(saved, tmp_path):
    stale = start(OLD)[1]
    with pytest.raises(
        ValueError, match=r"belong to the table '0.embed.\{item, shop, user\}'"
    ) as e:
        save(tmp_path, nnx.state((saved[1][0], stale)))
    assert "stack_" not in str(e.value)


def test_an_unreadable_array_is_named_by_its_tables_and_its_folder_as_it_is(saved, tmp_path):
    save(folder := tmp_path / "stack_0123abcd", nnx.state(saved[1][0]))
    store = ts.KvStore.open({"driver": "ocdbt", "base": folder.as_uri()}).result()
    del store[next(key for key in store.list().result() if key.endswith(b"heads.value/0.0"))]
    message = r"array 'embed.\{item, shop, user\}.heads' of the checkpoint \S+stack_0123abcd:"
    for read in (describe, lambda path: restore(path, nnx.state(saved[1][0]))):
        with pytest.raises(ValueError, match=message):
            read(folder)


def test_keeping_everything_is_an_error(saved):
    with pytest.raises(ValueError, match="Nothing in `like` is there"):
        restore(saved[0], {"other": jzch.Table.create(8, 1), "w": np.ones(2)}, "keep")


def test_describe(saved, monkeypatch):
    path, (model, _) = saved
    read = jzch.checkpoint._stored.Stored.read

    def small(array, *index):
        assert array._spec["path"].split(".")[-2] in ("heads", "layout", "links", "count")
        return read(array, *index)

    monkeypatch.setattr(jzch.checkpoint._stored.Stored, "read", small)
    assert describe(path) == {
        f"0.embed.{name}": TableInfo(each.capacity, WIDTH, np.float32, each.size, "adam")
        for name, each in jzch.stats(model.embed).items()
    }


def test_where_only_the_hashes_of_names_were_saved(saved, tmp_path, caplog):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path := tmp_path / "stock", nnx.state(saved[1]))
    assert list(describe(path)) == ["0.embed.?0", "0.embed.?1", "0.embed.?2"]
    assert "names=" in caplog.text
    found = describe(path, names=["item", "other"])["0.embed.item"]
    assert 300 <= found.capacity < 400
    run = resume(path, start({"a": config(), "item": config(300)}), rename={"user": "a"})
    assert_same_bits(known(run, "a"), known(saved[1], "user"))
    with pytest.raises(ValueError, match=r"lacks \['0.embed.a'\].*as a key of `rename`"):
        resume(path, start({"a": config()}))


def test_one_table_of_a_collection_of_format_1():
    path = ROOT / "tests/data/format_1"
    listed = describe(path, names=["user", "item"])
    (name,) = [name for name in listed if name.endswith(".item")]
    like = jzch.Table.create(500, listed[name].features)
    assert jzch.stats(restore(path, like, rename={"item": "table"})).size == listed[name].size > 0


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.slow
def test_tiered_tables_follow_their_names(unchanged, tmp_path, devices):
    def cached(*names, **options):
        return dict.fromkeys(names, config(40, eviction=None, **options))

    new = cached("a", "item", "tag") | cached("wide", features=5)
    with Tier(HostStore()) as tier:
        run = train(start(cached(*OLD)), OLD, SAVED, tier)
        save(tmp_path, nnx.state(run), tier=tier)
        assert describe(tmp_path)["0.embed.user"].size == len(
            tier.items(run[0].embed.table("user"))[0]
        )
        train(run, OLD, LATER, tier)
        run = resume(tmp_path, start(new, devices), "keep", {"user": "a"}, tier=tier)
        train(run, new, LATER, tier, a="user")
        for name, was in [("a", "user"), ("item", "item")]:
            expected = jzch.items(unchanged[0].embed.table(was))
            assert_same_bits(tier.items(run[0].embed.table(name)), expected)
    plain = Model({"shop": config(dtype=jnp.bfloat16)})
    nnx.update(plain, restore(tmp_path, nnx.state(plain)))
    keys, vectors = jzch.items(train(start(OLD), OLD, SAVED)[0].embed.table("shop"))
    assert_same_bits(jzch.items(plain.embed.table("shop")), (keys, vectors.astype(jnp.bfloat16)))


def plain_run(gradients, tx=ADAM, steps=1):
    """Tables of one seed with the same ids, which only their vectors and state tell apart."""
    params = jax.tree.map(lambda _: jzch.Table.create(50, 1), gradients)
    state, ids = tx.init(params), jzch.ids([1])
    for _ in range(steps):
        grads = jax.tree.map(lambda g, t: jzch.lookup_grad(t, ids, [[g]]), gradients, params)
        params, state = apply(tx, params, state, grads)
    return params, state


@pytest.mark.parametrize("tx", [ADAM, jzch.optim.partition(ADAM)], ids=["bare", "partition"])
def test_state_goes_to_its_own_table_where_one_name_ends_another(tmp_path, tx):
    save(tmp_path, plain_run({"tower": {"user": 1.0}, "item": 2.0}, tx))
    like = plain_run({"tower": {"user": 0}, "user": 0, "table": 0}, tx, steps=0)
    params, state = restore(tmp_path, like, "keep", {"item": "table"})
    expected = plain_run({"tower": {"user": 1.0}, "table": 2.0}, tx)[1]
    # The new table's state comes last.
    assert_same_bits(
        jax.tree.leaves(state), [*jax.tree.leaves(expected), *jax.tree.leaves(like[1])[-2:]]
    )
    assert jzch.stats(params["user"]).size == 0


def test_counts_follow_their_tables(tmp_path, caplog):
    tx = jzch.optim.partition({"a": ADAM, "b": ADAM})
    save(tmp_path, plain_run({"a": 1.0, "b": 1.0}, tx, steps=2))
    like = plain_run({"a": 0, "b": 0}, tx, steps=0)
    run = restore(tmp_path, like, "keep", {"a": "b"})
    assert [run[1].tables[key].count for key in "ab"] == [0, 2]
    save(tmp_path, run, overwrite=True)
    joined = restore(tmp_path, plain_run({"a": 0, "b": 0}, jzch.optim.partition(ADAM), steps=0))
    assert jzch.optim.count(joined[1]) == 2
    assert "had taken [0, 2] steps" in caplog.text


def test_a_renamed_table_hides_a_boxed_one_of_its_new_name(tmp_path):
    with jax.set_mesh((rows := sharding_on(2)).mesh):
        module = jzch.linen.Embed(50, 1, sharding=rows)
        params = {n: module.init(jax.random.key(ord(n)), jzch.ids([1]))["params"] for n in "ab"}
        save(tmp_path, params)
        assert_same_bits(restore(tmp_path, params, "keep", {"a": "b"})["b"], params["a"])


def test_what_cannot_follow_a_changed_collection_is_refused(saved, tmp_path):
    def create(*names):
        module = jzch.linen.EmbedCollection(dict.fromkeys(names, config()), {"f": "item"})
        params = module.init(jax.random.key(0), batch := {"f": jzch.ids([1])})
        pipeline = jzch.pipeline.semi_sync(module.apply, lambda _, e, __: e["f"].sum(), ADAM)
        return params, pipeline.init(params, batch)

    save(tmp_path, create("item"))
    with pytest.raises(ValueError, match="wait to be trained"):
        restore(tmp_path, create("ad", "item"), "keep")
    pure = nnx.to_pure_dict(nnx.state(Model(OLD | {"tag": config()})))
    with pytest.raises(ValueError, match="Pure arrays do not name their tables"):
        restore(saved[0], pure, "keep")


def test_a_new_table_is_not_filled_from_another_part_of_the_tree(tmp_path):
    table = jzch.Table.create(8, 1)
    save(tmp_path, {"user": table, "teacher": {"user": table, "item": table}})
    with pytest.raises(ValueError, match=r"several parts.*'', 'teacher'"):
        restore(tmp_path, {"user": table, "item": table}, "keep")
    with pytest.raises(ValueError, match="lacks"):
        restore(tmp_path, {"user": table, "value": {"user": table}})


def test_a_run_with_a_new_tiered_table_can_start_again_from_the_same_checkpoint(tmp_path):
    def create(*names):
        params = {name: jzch.Table.create(8, 1, eviction=None) for name in names}
        return params, ADAM.init(params)

    ids = jzch.ids([1, 2])
    with Tier(HostStore()) as tier:
        save(tmp_path, tier.fetch(*create("a"), {"a": ids}), tier=tier)
        for _ in range(2):
            run = restore(tmp_path, create("a", "b"), "keep", {"a": "b"}, tier=tier)
            params, _ = tier.fetch(*run, {"a": ids, "b": ids})
            assert all(np.isfinite(jzch.lookup(table, ids)).all() for table in params.values())


def test_modules_in_place_of_their_state_are_saved_and_restored_by_name(tmp_path):
    def modules(*names):
        tables = dict.fromkeys(names, jzch.TableConfig(20, 2))
        return {"m": nnx.List([jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))])}

    saved, ids = modules("a", "b"), jzch.ids([1])
    many = saved["m"][0]
    many.set_table("b", jzch.insert(many.table("b"), ids, np.ones((1, 2), np.float32)))
    jzch.checkpoint.save(tmp_path / "run", saved)
    assert sorted(jzch.checkpoint.describe(tmp_path / "run")) == ["m.0.a", "m.0.b"]
    restored = jzch.checkpoint.restore(tmp_path / "run", modules("b"))
    assert restored["m"][0]({"b": ids})["b"].tolist() == [[1, 1]]
