"""A server takes the tables that it needs by name, however the trainer has stacked them."""

import gc
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support.served import Twins, contents, rewrite, version

import jzch
from jzch.serving import Publisher, Replica, _tensors, freeze, load, save

HASH = re.compile(r"stack_[0-9a-f]{8}")
KEYS = np.random.default_rng(0).integers(2**64, size=32, dtype=np.uint64)
IDS = jzch.ids(KEYS[:8])


def configs(names, **special):
    """A config for each letter. `special` has more settings for some of them."""
    usual = {"capacity": 32, "features": 2}
    return {name: jzch.TableConfig(**usual | special.get(name, {})) for name in names}


def collection(names, features=None, sharding=None, **special):
    tables = configs(names, **special)
    return jzch.nnx.EmbedCollection(tables, features, sharding=sharding, rngs=nnx.Rngs(0))


def split():
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",)), jax.P("x"))


def trained(table, seed):
    """Writes 8 random ids, and removes 8."""
    rng = np.random.default_rng(seed)
    table = jzch.insert(table, jzch.ids(rng.permutation(KEYS[:16])[:8]), rng.normal(size=(8, 2)))
    return jzch.remove(table, jzch.ids(rng.permutation(KEYS[:32])[:8]))


def train(embed, names, seed):
    for name in names:
        embed.set_table(name, trained(embed.table(name), [seed, ord(name)]))
    return embed


def refusal(call, text, kind=ValueError):
    with pytest.raises(kind, match=text) as error:
        call()
    assert not HASH.search(str(error.value))


@pytest.fixture
def serve(tmp_path):
    """Returns what a replica makes of a model, after checking that `load` agrees with it."""

    def served(model, like):
        with Publisher(tmp_path) as publisher:
            path = version(tmp_path, publisher.publish(model).version)
        try:
            (replica := Replica(tmp_path, like)).refresh()
        except ValueError as error:
            with pytest.raises(ValueError, match=re.escape(str(error))):
                load(path, like)
            raise
        assert jax.tree.structure(load(path, like)) == jax.tree.structure(replica.params)
        return replica.params

    return served


@pytest.mark.parametrize("kind", ["module", "state", "sharded"])
def test_a_replica_goes_on_when_tables_are_added_restacked_and_dropped(kind, tmp_path):
    server = collection("bd", sharding=split() if kind == "sharded" else None)
    form = nnx.state if kind == "state" else lambda module: module
    publisher, replica = Publisher(tmp_path), Twins(tmp_path, form(server))
    apart = {"stack": "apart"}
    stages = [("bd", {}), ("abd", {}), ("abcd", {"a": apart, "d": apart}), ("bd", {})]
    for seed, (names, special) in enumerate(stages):
        trainer = collection(names, **special)
        for step in range(3):
            sent = publisher.publish(form(train(trainer, names, 3 * seed + step)))
            assert sent.whole == (step == 0)
            if step == seed % 3:  # The next refresh then applies two versions at once.
                continue
            assert replica.refresh() == sent.version
            served = replica.params
            served = nnx.merge(nnx.graphdef(server), served) if kind == "state" else served
            for name in "bd":
                assert contents(served.table(name)) == contents(trainer.table(name))
    batch = {"b": IDS, "d": IDS}
    np.testing.assert_array_equal(served(batch, concatenate=True), trainer(batch, concatenate=True))


def test_linen_s_variables_are_split_into_the_server_s_stacks(serve):
    trainer = jzch.linen.EmbedCollection(configs("abd"))
    server = jzch.linen.EmbedCollection(configs("bd", d={"stack": "apart"}))
    batch, key = {"b": IDS, "d": IDS}, jax.random.key(0)
    params = trainer.init(key, batch)["params"]
    for name in "abd":
        params = trainer.with_table(params, name, trained(trainer.table(params, name), ord(name)))
    served = serve({"params": params}, jax.eval_shape(server.init, key, batch))
    expected = trainer.apply({"params": params}, batch)
    jax.tree.map(np.testing.assert_array_equal, server.apply(served, batch), expected)


def test_a_saved_file_fills_a_frozen_like(tmp_path):
    save(tmp_path / "file", frozen := freeze(train(collection("abd"), "abd", 0), "float32"))
    served = load(tmp_path / "file", freeze(collection("bd"), "float32"))
    assert [contents(served.table(n)) for n in "bd"] == [contents(frozen.table(n)) for n in "bd"]


def test_tables_that_are_not_needed_are_not_kept(tmp_path):
    save(path := tmp_path / "file", freeze(train(collection("abd"), "abd", 0), "float32"))
    rows = 1 << 17  # With the ids, these take 2 MiB in each of the two tables.
    big = {"ids": np.arange(rows, dtype=np.uint64), "rows": np.ones((rows, 2), np.float32)}
    rewrite(path, lambda _, t: t.update({f"0.{n}.{k}": v for n in "02" for k, v in big.items()}))
    load(path, like := collection("b"))
    gc.collect()
    tracemalloc.start()
    try:
        load(path, like)
        assert 1 << 20 < tracemalloc.get_traced_memory()[1] < 2 << 20  # It is one tensor at a time.
    finally:
        tracemalloc.stop()
    path.write_bytes(path.read_bytes().replace(big["rows"][:4].tobytes(), bytes(32), 1))
    refusal(lambda: load(path, like), "its checksum is wrong")


def test_the_digest_of_a_needed_table_is_checked(tmp_path, monkeypatch):
    Publisher(tmp_path).publish({"m": train(collection("abd"), "abd", 0)})
    read = _tensors.read

    def changed(*args, **options):
        (file := read(*args, **options)).tensors["0.2.rows"] += 1
        return file

    monkeypatch.setattr(_tensors, "read", changed)
    assert Replica(tmp_path, {"m": collection("b")}).refresh() == 1
    refusal(Replica(tmp_path, {"m": collection("bd")}).refresh, "'m.d' would differ")


def test_a_table_that_does_not_fit_is_named(serve):
    model, listing = {"m": collection("abd")}, r".* saved tables are \['m.a', 'm.b', 'm.d'\]"
    refusal(lambda: serve(model, {"m": collection("bc")}), f"the table 'm.c', but{listing}")
    wide = {"m": collection("bd", d={"features": 3})}
    refusal(lambda: serve(model, wide), f"'m.d' was saved as a table of width 2.*3{listing}")
    mixed = collection("bd", d={"dtype": jnp.bfloat16})
    refusal(lambda: serve(mixed, collection("bd")), "'b' as float32 .* 'd' as bfloat16")
    assert serve(mixed, collection("bd", d={"stack": "apart"})).table("d").dtype == jnp.bfloat16


def test_a_refusal_leaves_the_replica_as_it_was(tmp_path):
    publisher, replica = Publisher(tmp_path), Replica(tmp_path, collection("bd"))
    publisher.publish(collection("abd"))
    replica.refresh()
    before = replica.params
    publisher.publish(collection("b"))
    refusal(replica.refresh, "the table 'd', but the file does not")
    assert replica.params is before
    publisher.publish(collection("bd"))
    assert replica.refresh() == 3


def test_two_tables_of_one_name_are_not_mixed_up(serve):
    def stacks(names):
        return jzch.linen.EmbedCollection(configs(names)).init(jax.random.key(0), {})["params"]

    both = stacks("bd") | stacks("abd")
    assert serve(both, stacks("bd")).keys() == stacks("bd").keys()
    refusal(lambda: serve(both, stacks("b")), "2 tables called 'b'")


def test_a_feature_has_its_saved_table_and_combiner(serve):
    features = {"new": "a", "f": jzch.Feature("d", "mean"), "g": "b"}
    trainer = train(collection("abd", features), "bd", 0)
    served = serve(trainer, collection("bd", {"f": "b", "g": "b"}))
    batch = {"g": IDS, "f": jzch.bags(KEYS[:16].reshape(8, 2).tolist())}
    np.testing.assert_array_equal(served(batch, concatenate=True), trainer(batch, concatenate=True))


@pytest.mark.parametrize(
    ("features", "text"),
    [
        ({"f": "b", "h": "b"}, r"has the features \['h'\], but the saved"),
        ({"g": "b", "f": "b"}, r"saved in the order \['f', 'g'\].*concatenate=True"),
        ({"new": "b"}, "'new' was saved with the table 'a'"),
    ],
)
def test_a_feature_that_cannot_be_served_as_saved_is_refused(features, text, tmp_path):
    save(tmp_path / "file", freeze(collection("abd", {"new": "a", "f": "d", "g": "b"}), "float32"))
    refusal(lambda: load(tmp_path / "file", collection("bd", features)), text)


@pytest.mark.parametrize("tables", ["bd", "abd"])
def test_a_state_s_feature_that_has_moved_to_another_table_is_refused(serve, tables):
    model, like = collection("abd", {"f": "a"}), collection(tables, {"f": "b"})
    refusal(lambda: serve(nnx.state(model), nnx.state(like)), "'f' was saved with the table 'a'")


def test_the_features_of_a_large_collection_are_saved(tmp_path):
    def large(table):
        return collection("bd", dict.fromkeys(map(str, range(1001)), table))

    save(path := tmp_path / "file", freeze(model := train(large("d"), "bd", 0), "float32"))
    np.testing.assert_array_equal(load(path, large("b"))({"7": IDS})["7"], model({"7": IDS})["7"])
    rewrite(path, lambda header, _: header["modules"][""].update(_plan={}))
    assert load(path, large("b"))._plan == large("b")._plan


class Parts(nnx.Module):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, part)


def embed():
    return jzch.nnx.Embed(32, 2, rngs=nnx.Rngs(0))


def linear():
    return nnx.Linear(2, 2, rngs=nnx.Rngs(0))


def test_an_added_module_with_a_table_is_left_out(serve):
    added = {"shop": embed(), "more": collection("bd"), "tower": Parts(ids=embed(), mix=linear())}
    model = Parts(user=embed(), head=linear(), **added)
    served = serve(model, Parts(user=embed(), head=linear()))
    assert not added.keys() & vars(served).keys()
    np.testing.assert_array_equal(served.head(served.user(IDS)), model.head(model.user(IDS)))


def test_what_could_change_the_server_s_results_is_not_left_out(serve):
    user, extra = embed(), "only the file has "
    for model, like, text in [
        (Parts(u=user, shop=embed(), gate=linear()), Parts(u=user), "gate.bias', 'gate.kernel'"),
        (Parts(u=user, v=embed()), Parts(u=user, v=user), "v.table'"),
        (Parts(u=user, v=embed()), Parts(u=user, v=None), "v.table'"),
        (nnx.List([embed(), user]), nnx.List([user]), "1.table'.*numbered"),
        ([collection("bd"), collection("bd")], [collection("bd")], "1.{b, d}'"),
    ]:
        refusal(lambda: serve(model, like), rf"{extra}\['{text}")  # noqa: B023


class Tower(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.BatchNorm(use_running_average=True)(jzch.linen.Embed(32, 2)(ids))


class Towers(nn.Module):
    names: tuple

    @nn.compact
    def __call__(self, ids):
        return [Tower(name=name)(ids) for name in self.names]


def test_linen_s_modules_can_be_left_out_only_if_they_have_names(serve):
    def variables(*names):
        return Towers(names).init(jax.random.key(0), IDS)

    model = variables("shop", "user")
    served = Towers(("user",)).apply(serve(model, variables("user")), IDS)
    np.testing.assert_array_equal(served[0], Towers(("shop", "user")).apply(model, IDS)[1])
    refusal(lambda: serve(variables(None, None), variables(None)), "Tower_1.*numbered")


def test_no_error_shows_a_stack_s_hash(tmp_path):
    model, path = {"m": collection(["b", "x.y"])}, tmp_path / "file"
    refusal(lambda: save(path, model), r"'m.\{b, x.y\}' is live", TypeError)
    table = jzch.insert(model["m"].table("x.y"), IDS, np.full((8, 2), 1e9))
    model["m"].set_table("x.y", table)
    refusal(lambda: freeze(model, "float16"), "'m.x.y' has numbers too large")
    refusal(lambda: Publisher(tmp_path, "float16").publish(model), "'m.x.y' has numbers too large")
    moments = {"mu": dict.fromkeys(model["m"].stacks, jnp.nan)}
    refusal(lambda: freeze(model | moments), r"'mu.\{b, x.y\}' has a NaN")
    like = jax.eval_shape(lambda: nnx.state(collection("bd", sharding=split())))
    refusal(lambda: Replica(tmp_path, like), r"'\{b, d\}' is split over")
