"""Stored pickles load whole, and new ones name nothing private."""

import copy
import io
import operator
import pickle
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from support import ROOT
from support.harness import assert_same_bits, without_magic
from support.public import public

import jzch
from jzch._base._format import ONLY_WAITED, Head, Layout

DATA = ROOT / "tests/data"
FIRST = DATA / "pickles_1.pickle"
LATER = [DATA / f"pickles_{n}.pickle" for n in (2, 3, 4)]
IDS = jzch.ids([3, 4, 5])


@pytest.fixture(scope="module")
def maker():
    return runpy.run_path(str(DATA / "pickles_3.py"))


@pytest.fixture(scope="module")
def new(maker):
    return maker["build"]()


@pytest.fixture(scope="module", params=[*LATER, None], ids=["2", "3", "4", "today"])
def load(request, new):
    """Gives a group of a stored file, or of today's objects after a round trip."""
    if request.param is None:
        return lambda group: pickle.loads(pickle.dumps(new[group]))
    stored = pickle.loads(request.param.read_bytes())

    def load(group):
        if group not in stored:
            pytest.skip(f"That version had no {group}.")
        return pickle.loads(stored[group])

    return load


def assert_same(old, new):
    """The files were made on the JAX backend, whose floats agree with the others' to rounding."""
    assert jax.tree.structure(old) == jax.tree.structure(new)
    for (path, a), b in zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True):
        name = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        if "heads" in name:  # The second release left this word at zero.
            a, b = (np.delete(np.asarray(x), Head.TICKS_FROM, 1) for x in (a, b))
        if "layout" in name:  # Those releases marked admission as they marked decay.
            a, b = np.array(a), np.array(b)
            for words in a, b:
                since = words[..., Layout.SINCE]
                since[since == ONLY_WAITED] *= 2
        if not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = (np.asarray(x).view(np.float32) if "rows" in name else x for x in (a, b))
            np.testing.assert_allclose(a, b, 1e-5 * (a.dtype == np.float32), err_msg=name)


def test_each_object_of_the_first_release_equals_one_made_today_and_trains_on():
    maker = runpy.run_path(str(FIRST.with_suffix(".py")))
    old, new = pickle.loads(FIRST.read_bytes()), maker["build"]()
    bags = [each["trees"].pop("bags") for each in (old, new)]  # Today's have checksums.
    assert_same_bits(*(jzch.lookup(new["trees"]["table"], b, combiner="mean") for b in bags))
    assert_same_bits(old["trees"], without_magic(new["trees"]))
    assert (old["values"], old["functions"]) == (new["values"], new["functions"])
    assert {copy.cause for copy in old["report"].copies} == {"not donated"}
    results = [
        maker["step"](each["trees"]["table"], each["trees"]["state"], each["grad"])
        for each in (old, new)
    ]
    assert_same_bits(*map(without_magic, results))


@pytest.mark.parametrize("group", ["trees", "variables", "modules", "sharded"])
def test_pytrees_equal_those_made_today(load, new, group):
    assert_same(load(group), new[group])


def test_a_batch_has_its_features(load, new):
    assert_same_bits(dict(load("batch")), dict(new["batch"]))
    assert not jax.tree.leaves(load("batch"))[0].flags.writeable


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_copies_equal_their_sources(new, copier):
    for each in (*new["trees"].values(), *new["gradients"], *new["modules"].values(), new["batch"]):
        assert_same(copier(each), each)


def test_a_table_trains_on_with_its_state_and_gradients(load, new, maker):
    def trained(trees, grads):
        return maker["SECOND"]["step"](trees["table"], trees["state"], grads[0] + grads[1])

    assert_same(trained(load("trees"), load("gradients")), trained(new["trees"], new["gradients"]))


def test_modules_look_up_and_take_a_table(load, new):
    modules, inputs = load("modules"), {"viewer": jzch.bags([[3, 4]]), "target": IDS}
    merged = nnx.merge(load("graph"), nnx.state(modules["collection"]))
    for name in ("embed", "frozen"):
        assert_same(modules[name](IDS[None]), new["modules"][name](IDS[None]))
    for collection in (modules["collection"], merged):
        assert_same(collection(inputs), new["modules"]["collection"](inputs))
    merged.set_table("item", jzch.insert(merged.table("item"), IDS, np.ones((3, 2))))
    assert np.all(merged(inputs)["target"] == 1)


def test_a_linen_module_has_its_settings(load, new):
    module = load("linen")
    assert (module.tables, module.features) == (new["linen"].tables, new["linen"].features)
    assert module.summary() == new["linen"].summary()


def test_planned_configs_keep_what_the_plan_saw(load, new):
    def records(configs):
        return [config._record for config in configs.values()]

    assert load("planned") == new["planned"]
    assert records(load("planned")) == records(new["planned"]) != [None, None]


def test_values_reports_and_public_names_are_today_s(load, new):
    assert load("values") == new["values"]
    assert load("public").items() <= new["public"].items()
    copies = load("report").copies
    assert [copy.cause for copy in copies] == ["not donated"] * len(copies) != []
    assert all(copy.path.startswith("table.") and copy.nbytes > 0 for copy in copies)


def names_in(data):
    """The paths of the classes and functions of jzch that a pickle names."""
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(data)).load()
    return {name for name in names if name.startswith("jzch.")}


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_new_pickles_name_only_the_public_api(new, protocol):
    named = names_in(pickle.dumps([new, jzch.Table.create, jzch.Ids.to_numpy], protocol))
    assert set(new["public"]) <= named <= {name for name, _ in public()}


def test_new_pickles_name_no_private_field(new):
    fields = {
        "confined",
        "selected",
        "portable",
        "_spec",
        "_kind",
        "_packed",
        "_configs",
        "is_field",
    }
    data = pickle.dumps(new, 4)
    assert [name for name in fields if bytes([0x8C, len(name)]) + name.encode() in data] == []


def test_a_gradient_of_other_leaves_is_copied_as_it_is(new):
    sizes = jax.tree.map(operator.attrgetter("size"), new["gradients"])
    for same in (pickle.loads(pickle.dumps(sizes)), [*map(copy.copy, sizes)]):
        assert jax.tree.flatten(same) == jax.tree.flatten(sizes)


def test_a_class_of_a_later_version_asks_for_an_upgrade(new):
    with pytest.raises(ValueError, match="'spex', which this version of jzch does not know"):
        pickle.loads(pickle.dumps(new["trees"]["table"]).replace(b"spec", b"spex"))


def test_no_other_name_appears_in_a_module():
    with pytest.raises(ImportError):
        __import__("jzch._never_existed")
    assert not hasattr(jzch.nnx, "lookup")


FRESH = """
import pickle, sys
assert "jzch" not in sys.modules
print(pickle.load(open(sys.argv[1], "rb"))["trees"]["table"])
for path in sys.argv[2:]:
    for data in pickle.load(open(path, "rb")).values():
        pickle.loads(data)
"""
NO_FAKES = """
import sys, jzch
print([name for name, m in sys.modules.items() if "jzch." in name and not hasattr(m, "__file__")])
print("flax.nnx" in sys.modules)
"""


def run(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)


@pytest.mark.slow
@pytest.mark.parametrize("files", [LATER, LATER[::-1]], ids=["oldest first", "newest first"])
def test_a_process_that_has_not_imported_jzch_loads_them(files):
    assert run(FRESH, FIRST, *files).startswith("Table(capacity=10, features=2")


@pytest.mark.slow
def test_importing_jzch_makes_no_fake_module():
    assert run(NO_FAKES).split() == ["[]", "False"]
