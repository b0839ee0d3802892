"""Pickles of an earlier release load, though the modules that they name have moved."""

import pickle
import runpy
import subprocess
import sys

import pytest
from support import ROOT
from support.harness import assert_same_bits, unsealed

import jzch

FILE = ROOT / "tests/data/pickles_1.pickle"


@pytest.fixture(scope="module")
def maker():
    return runpy.run_path(str(FILE.with_suffix(".py")))


def test_each_object_equals_one_made_today_and_trains_on(maker):
    old, new = pickle.loads(FILE.read_bytes()), maker["build"]()
    bags = [each["trees"].pop("bags") for each in (old, new)]  # Today's have checksums.
    assert_same_bits(*(jzch.lookup(new["trees"]["table"], b, combiner="mean") for b in bags))
    assert_same_bits(old["trees"], unsealed(new["trees"]))
    assert (old["values"], old["functions"]) == (new["values"], new["functions"])
    assert {copy.cause for copy in old["report"].copies} == {"not donated"}
    results = [
        maker["step"](each["trees"]["table"], each["trees"]["state"], each["grad"])
        for each in (old, new)
    ]
    assert_same_bits(*map(unsealed, results))


def test_today_s_objects_can_be_pickled(maker):
    new = maker["build"]()
    assert_same_bits(pickle.loads(pickle.dumps(new))["trees"], new["trees"])


@pytest.mark.slow
def test_a_process_that_has_not_imported_jzch_loads_them():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['trees']['table'])"
    shown = subprocess.check_output([sys.executable, "-c", script, FILE], text=True)
    assert shown.startswith("Table(capacity=10, features=2")
