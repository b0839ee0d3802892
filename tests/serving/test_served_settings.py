"""A model is served with the settings that it was saved with, or `like` is refused."""

import collections
import dataclasses
import enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.served import rewrite

import jzch
from jzch.serving import Publisher, Replica, freeze, load, save

BAGS = [[1, 2], [2, 3, 99]]


class Model(nnx.Module):
    def __init__(self, combiner="mean", unseen="zeros", dtype=None, rate=0.5, act=jax.nn.relu):
        rngs, tables = nnx.Rngs(0), {name: jzch.TableConfig(20, 4) for name in "ab"}
        features = {"f": jzch.Feature("a" if combiner == "mean" else "b", combiner)}
        self.bag = jzch.nnx.EmbedBag(20, 4, combiner, dtype=dtype, rngs=rngs)
        self.many = jzch.nnx.EmbedCollection(tables, features, rngs=rngs)
        self.layers = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(rate, rngs=rngs), act)
        self.unseen = unseen

    def __call__(self, bags):
        parts = self.bag(bags, unseen=self.unseen), self.many({"f": bags}, unseen=self.unseen)["f"]
        return self.layers(jnp.concatenate(parts, -1))

    def fill(self):
        ids, vectors = jzch.ids([1, 2, 3]), np.arange(12.0).reshape(3, 4) / 7
        self.bag.table = jzch.insert(self.bag.table, ids, vectors)
        self.many.set_table("a", jzch.insert(self.many.table("a"), ids, 2 * vectors))
        return self


def through_a_file(model, like, folder):
    save(folder / "file", [freeze(model, "float32")])
    return load(folder / "file", [like])[0]


def through_a_replica(model, like, folder):
    Publisher(folder).publish(model)
    (replica := Replica(folder, like)).refresh()
    return replica.params


each_way = pytest.mark.parametrize("serve", [through_a_file, through_a_replica])


@each_way
def test_the_mode_combiners_and_dtypes_are_the_saved_ones(serve, tmp_path):
    (model := Model(dtype=jnp.bfloat16).fill()).eval()
    like = nnx.eval_shape(lambda: Model("sum", "init"))
    before, served, bags = repr(nnx.graphdef(like)), serve(model, like, tmp_path), jzch.bags(BAGS)
    np.testing.assert_array_equal(served(bags), model(bags), strict=True)
    call = nnx.jit(lambda model, bags: model(bags))
    np.testing.assert_allclose(call(served, bags), call(model, bags), rtol=1e-6)
    assert repr(nnx.graphdef(like)) == before
    assert like.many._plan == Model("sum").many._plan


@each_way
def test_a_like_in_eval_mode_stays_in_it(serve, tmp_path):
    model, like = Model().fill(), nnx.eval_shape(Model)
    model.training, like.training = True, False
    like.eval()
    served = serve(model, like, tmp_path)
    model.eval()
    np.testing.assert_array_equal(served(jzch.bags(BAGS)), model(jzch.bags(BAGS)))
    assert not served.training


def test_a_like_without_dropout_gets_none(tmp_path):
    served = through_a_file(Model(), nnx.eval_shape(lambda: Model(rate=0.0)), tmp_path)
    assert served.layers.layers[1].rate == 0


@each_way
def test_another_function_is_refused(serve, tmp_path):
    with pytest.raises(ValueError, match=r"layers\.2' was saved as the function relu, but `like`"):
        serve(Model(), nnx.eval_shape(lambda: Model(act=jax.nn.gelu)), tmp_path)


class Pool(enum.Enum):
    FIRST, LAST = 1, 2


@dataclasses.dataclass(frozen=True)
class Config:
    pool: Pool
    steps: tuple


class Range(NamedTuple):
    low: float


class Holder(nnx.Module):
    def __init__(self, value):
        self.weight, self.value = nnx.Param(jnp.ones(1)), value


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (Config(Pool.LAST, (1, 2, 3)), Config(Pool.FIRST, ())),
        ({"a": [Range(-np.inf), abs]}, {"a": [Range(0.0), abs]}),
        (np.dtype("float64"), None),
        (None, np.float32),
        (True, 1),
        ({"click": 1.0, "buy": 5.0}, {"buy": 2.0, "click": 1.0}),
        ({7: 1.0}, {7: 2.0}),
        ({"train": False}, {"train": True}),
        (2**70, 0),
    ],
    ids=str,
)
def test_a_plain_attribute_comes_back(saved, own, tmp_path):
    before = repr(own)
    assert repr(through_a_file(Holder(saved), Holder(own), tmp_path).value) == repr(saved)
    assert repr(own) == before


def test_a_string_stays_out_of_the_file_and_another_is_refused(tmp_path):
    secret = {"token": "swordfish"}
    assert through_a_file(Holder(secret), Holder(secret), tmp_path).value == secret
    assert b"swordfish" not in (tmp_path / "file").read_bytes()
    assert b"token" not in (tmp_path / "file").read_bytes()
    with pytest.raises(ValueError, match=r"value\.token' was saved as the string.* has 'cod'"):
        load(tmp_path / "file", [Holder({"token": "cod"})])


def test_a_placement_and_an_object_that_no_file_can_hold_are_those_of_like(tmp_path):
    assert through_a_file(Holder(jax.P("x")), Holder(None), tmp_path).value is None
    assert through_a_file(Holder(object()), Holder(own := object()), tmp_path).value is own


UNLIKE = {
    "fewer keys": ({"a": 1, "b": 2}, {"a": 1}),
    "more keys": ({1: 1}, {1: 1, 2: 2}),
    "saved object": (object(), None),
    "own object": (None, object()),
    "partial": tuple(partial(jax.nn.leaky_relu, negative_slope=x) for x in (0.1, 0.2)),
    "long tuple": (tuple(range(1001)), tuple(range(1, 1002))),
    "long dict": (dict.fromkeys(range(1001), 1), dict.fromkeys(range(1001), 2)),
    "set": (frozenset("ab"), frozenset("ac")),
    "slice": (slice(2), slice(1)),
    "inner bool": ((1, True), (1, False)),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_what_a_file_cannot_give_back_must_be_the_same(name, tmp_path):
    saved, own = UNLIKE[name]
    assert through_a_file(Holder(saved), Holder(saved), tmp_path).value == saved
    with pytest.raises(ValueError, match=r"value(\.1)?' was saved as"):
        load(tmp_path / "file", [Holder(own)])


@each_way
def test_a_module_s_own_switch_is_not_turned_on(serve, tmp_path):
    with pytest.raises(ValueError, match=r"value' was saved as True.*saved or published"):
        serve(Holder(True), Holder(False), tmp_path)


@each_way
def test_a_state_has_no_settings_for_a_module(serve, tmp_path):
    state = nnx.state(Holder(1))
    assert serve(state, state, tmp_path / "state")["weight"].shape == (1,)
    with pytest.raises(ValueError, match="saved as an NNX state"):
        serve(state, Holder(0), tmp_path / "module")


def test_each_version_has_its_own_settings_and_equal_ones_compile_once(tmp_path):
    publisher, replica, graphs = Publisher(tmp_path), Replica(tmp_path, Holder(0)), []
    for value in 1, 1, 0:
        publisher.publish(Holder(value))
        replica.refresh()
        assert replica.params.value == value
        graphs.append(nnx.graphdef(replica.params))
    assert graphs[0] == graphs[1] != graphs[2]


def test_a_file_adds_no_attribute_and_one_without_settings_opens(tmp_path):
    save(path := tmp_path / "file", Holder(1))
    rewrite(path, lambda header, _: header["modules"][""].update(more=1))
    served = load(path, Holder(0))
    assert (served.value, served.weight.shape, hasattr(served, "more")) == (1, (1,), False)
    rewrite(path, lambda header, _: header["modules"][""].update(weight=1))
    with pytest.raises(ValueError, match="'weight' was saved as 1"):
        load(path, Holder(0))
    rewrite(path, lambda header, _: header.update(modules=[1]))
    with pytest.raises(ValueError, match="damaged"):
        load(path, Holder(0))
    rewrite(path, lambda header, _: header.pop("modules"))
    assert load(path, Holder(0)).value == 0


def collection_of(feature):
    return jzch.nnx.EmbedCollection(
        {"a": jzch.TableConfig(20, 4)}, {"f": feature}, rngs=nnx.Rngs(0)
    )


@each_way
def test_a_feature_that_was_saved_unpooled_is_served_so(serve, tmp_path):
    model, like = map(collection_of, [jzch.Feature("a", pooled=False), jzch.Feature("a", "mean")])
    found = serve(model, like, tmp_path)({"f": jzch.bags(BAGS)})["f"]
    np.testing.assert_array_equal(found, jzch.lookup(model.table("a"), jzch.ids([1, 2, 2, 3, 99])))


def test_a_feature_of_a_file_that_does_not_say_is_pooled(tmp_path):
    def as_before(header, tensors):
        features = header["modules"][""]["_plan"]["fields"]
        features["f"] = {"fields": {"table": "a", "combiner": "mean"}}

    model, inputs = collection_of(jzch.Feature("a", "mean")), {"f": jzch.bags(BAGS)}
    save(path := tmp_path / "file", freeze(model, "float32"))
    rewrite(path, as_before)
    for feature in jzch.Feature("a", "mean"), jzch.Feature("a", pooled=False, touch=False):
        np.testing.assert_array_equal(
            load(path, collection_of(feature))(inputs)["f"], model(inputs)["f"]
        )


def test_a_stored_digest_of_features_that_do_not_say_still_matches(tmp_path):
    def holder(**options):
        feature = jzch.Feature("t", "mean", **options)
        return Holder(collections.OrderedDict(f0=feature, f1=feature))

    def as_before(header, tensors):
        header["modules"][""]["value"] = {"contents": "fff04467"}

    save(path := tmp_path / "file", freeze(holder(), "float32"))
    rewrite(path, as_before)
    assert load(path, holder()).value == holder().value
    with pytest.raises(ValueError, match="saved as the value with the digest fff04467"):
        load(path, holder(touch=False))


@each_way
def test_features_are_concatenated_in_the_saved_order(serve, tmp_path):
    def collection(names):
        tables = {name: jzch.TableConfig(20, 4) for name in "ab"}
        return jzch.nnx.EmbedCollection(tables, {n: n for n in names}, rngs=nnx.Rngs(0))

    model, ids = collection("ba"), dict.fromkeys("ab", jzch.ids([1, 2]))
    served, apart = serve(model, collection("ab"), tmp_path), model(ids)
    expected = np.concatenate([apart["b"], apart["a"]], -1)
    np.testing.assert_array_equal(served(ids, concatenate=True), expected)
