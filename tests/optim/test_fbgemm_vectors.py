"""The optimizers against runs recorded from FBGEMM, and the NumPy oracle against the same."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT
from support.harness import assert_close, state_of, train
from support.oracle import DictTable

import jzch

CASES = [
    "adagrad_sum",
    "adagrad_weighted",
    "adagradw_halflife_mean",
    "adagradw_halflife_zero_sum",
    "adagradw_linear_sum",
    "adagradw_linear_warmup_weighted",
    "adagradw_sqrt_late_start_mean",
    "adagradw_sqrt_mean",
    "adagradw_sqrt_schedule_clip_sum",
    "adagradw_sqrt_sum",
    "adagradw_sqrt_warmup_sum",
    "adagradw_sqrt_weighted",
    "rowwise_adagrad_clip_mean",
    "rowwise_adagrad_decouple_weighted",
    "rowwise_adagrad_l2_mean",
    "rowwise_adagrad_sum",
    "sgd_clip_weighted",
    "sgd_mean",
    "sgd_sum",
]
FOLDER = ROOT / "tests/data/fbgemm"
TOLERANCE = 1e-5


@pytest.fixture(params=CASES)
def case(request):
    return json.loads((FOLDER / f"{request.param}.json").read_text())


def options(case):
    """FBGEMM's hyperparameters under jzch's names."""
    rule, hyper = case["optimizer"], case["hyper"]
    rate, start = hyper["learning_rate"], hyper.get("start_step", 0)
    schedule = isinstance(rate, list)
    result = {"learning_rate": (lambda n: jnp.array(rate)[n - start]) if schedule else rate}
    if rule != "sgd":
        result["eps"] = hyper["eps"]
    if rule == "rowwise_adagrad" and hyper["weight_decay_mode"] != "none":
        result["weight_decay"] = hyper["weight_decay"]
        result["decay"] = {"l2": "l2", "decouple": "decoupled"}[hyper["weight_decay_mode"]]
    if rule == "adagradw":
        result["weight_decay"] = hyper["weight_decay"]
        result["scale"] = {-1: "sqrt", -2: "linear"}.get(hyper["counter_halflife"], "none")
        result["max_rate"] = hyper["adjustment_ub"]
        result["warmup_steps"] = max(hyper["adjustment_iter"], 0)
    return result


def cotangent_of(case, step):
    hyper = case["hyper"]
    limit = hyper["max_gradient"] if hyper.get("gradient_clipping") else np.inf
    return np.clip(np.array(step["output_grad"], np.float32), -limit, limit)


def combiner_of(case):
    return "mean" if case["pooling"] == "mean" else "sum"


@pytest.mark.kernels
def test_training_matches_fbgemm(case):
    rule, combiner = case["optimizer"], combiner_of(case)
    initial = np.array(case["initial_weights"], np.float32)
    keys = (np.arange(len(initial)) << 40) + 5  # they differ only in the high word
    table = jzch.insert(jzch.Table.create(64, initial.shape[1]), jzch.ids(keys), initial)
    tx = getattr(jzch.optim, rule)(**options(case))
    state = tx.init(table)
    state = state._replace(count=state.count + case["hyper"].get("start_step", 0))
    touched = np.zeros(len(keys), bool)
    for step in case["steps"]:
        weights = step["per_id_weights"]
        weights = None if weights is None else np.array(weights, np.float32)
        bags = jzch.bags(keys[step["rows"]], step["lengths"], weights=weights, pad_to=32)
        assert_close(jzch.lookup(table, bags, combiner=combiner), step["pooled"], TOLERANCE)
        table, state = train(tx, table, state, bags, cotangent_of(case, step), combiner)
        touched[step["rows"]] = True

    final = jzch.items(table)[1]
    assert_close(final, case["final_weights"], TOLERANCE)
    np.testing.assert_array_equal(final[~touched], initial[~touched])
    if rule == "sgd":
        return
    expected = case["final_state"]
    actual = state_of(rule, state, np.asarray(jzch.locate(table, jzch.ids(keys))))
    assert_close(actual if rule == "adagrad" else actual[:, 0], expected["momentum1"], TOLERANCE)
    if rule == "adagradw":
        np.testing.assert_array_equal(actual[:, 2], expected["prev_iter"])
        np.testing.assert_array_equal(jzch.optim.count(state), expected["iter"])
        if case["hyper"]["counter_halflife"] < 0:  # otherwise FBGEMM's count decays, and is unused
            np.testing.assert_array_equal(actual[:, 1], expected["row_counter"])


def test_the_oracle_matches_fbgemm(case):
    initial = dict(enumerate(case["initial_weights"]))
    oracle = DictTable(initial, case["optimizer"], **options(case))
    oracle.count = case["hyper"].get("start_step", 0)
    for step in case["steps"]:
        cuts, weights = np.cumsum(step["lengths"])[:-1], step["per_id_weights"]
        bags = np.split(np.array(step["rows"], int), cuts)
        weights = None if weights is None else np.split(np.array(weights), cuts)
        assert_close(oracle.pool(bags, combiner_of(case), weights), step["pooled"], TOLERANCE)
        oracle.update(bags, cotangent_of(case, step), combiner_of(case), weights)
    assert_close([oracle.read(key) for key in initial], case["final_weights"], TOLERANCE)
