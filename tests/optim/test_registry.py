"""The registry of rules refuses what would otherwise train with a wrong setting."""

import numpy as np
import pytest
from support import runs
from support.harness import HYPER

import jzch
from jzch._base._format import Link
from jzch._base._rules import RULES, Rule
from jzch.optim._sparse import sparse_optimizer


def test_every_rule_is_public_and_is_among_those_that_are_tested():
    names = {rule.name for rule in RULES.values()}
    assert names == set(HYPER)
    assert names <= set(jzch.optim.__all__)


def test_the_numbers_that_checkpoints_store_never_change():
    names = "sgd adagrad rowwise_adagrad adagradw adam rowwise_adam ftrl"
    assert [RULES[number].name for number in range(7)] == names.split()


@pytest.mark.parametrize("settings", [{}, {"epsilon": 1.0}, {"eps": 1.0, "decay": 0.1}], ids=str)
def test_an_unknown_or_missing_setting_is_refused(settings):
    with pytest.raises(TypeError, match=r"adagrad has the settings \['eps'\], not"):
        sparse_optimizer(RULES[1], 0.1, False, **settings)


def test_a_number_that_is_taken_is_refused():
    with pytest.raises(ValueError, match="lion cannot have the number 4 of adam"):
        Rule(4, "lion", {}, RULES[0].update)
    with pytest.raises(ValueError, match="must be from 0 to 63"):
        Rule(64, "lion", {}, RULES[0].update)


def test_the_state_of_a_later_version_s_rule_is_named(tmp_path):
    run = runs.create()
    links = np.array(run["state"].tables.links)
    links[:, Link.RULE] = 63
    state = run["state"]._replace(tables=run["state"].tables._replace(links=links))
    with pytest.raises(ValueError, match="unknown rule 63, which may need a newer jzch"):
        jzch.checkpoint.save(tmp_path, run | {"state": state})
    with pytest.raises(ValueError, match=r"rule 63.*Upgrade jzch"):
        jzch.resize(run["table"], 1000, state)
