"""The GPU benchmark, at its small size on whatever device there is."""

import importlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

import jzch


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.heavy
def test_the_small_run_times_and_profiles_every_case(module, tmp_path, capsys):
    output, cases = tmp_path / "results.json", module("gpu.workload").CASES
    arguments = ["--small", "--output", str(output), "--beside", "profiler", "jax"]
    assert module("gpu.run").main(arguments) == 0
    times, table = json.loads(output.read_text())["times"], capsys.readouterr().out
    for case, label in cases.items():
        assert f"{label:<20}{times['jzch'][case] * 1e3:>9.3f}" in table
        assert max(each["launches"] for each in times["profiler"][case].values()) >= 1
    assert times["jax"].keys() == {"sgd", "adam", "lookup"}
    assert "SMALL RUN" in table


@pytest.mark.parametrize(
    ("case", "owner", "name", "wrong"),
    [
        ("sgd", jzch.optim, "sgd", lambda sgd: lambda rate: sgd(rate * 1.1)),
        ("adam", jzch.optim, "adam", lambda _: jzch.optim.sgd),
        ("locate", jzch, "locate", lambda locate: lambda *given: locate(*given) // 2),
        ("padded", jzch, "bags", lambda bags: lambda ids, n, pad_to: bags(ids, n[::-1])),
    ],
)
def test_a_wrong_result_is_not_timed(module, monkeypatch, case, owner, name, wrong):
    monkeypatch.setattr(owner, name, wrong(getattr(owner, name)))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        module("gpu.cases").PREPARE[case](module("gpu.workload").SMALL)


def test_a_case_that_fails_does_not_stop_the_next(module, monkeypatch, capsys):
    worker = module("gpu.worker")
    monkeypatch.setitem(worker.START, "jzch", lambda _: {"adam": 2.0}.__getitem__)
    worker.main("jzch", "small", "sgd", "adam")
    lines = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert lines == [["error", "sgd: KeyError: 'sgd'"], ["adam", 2.0]]


@pytest.mark.parametrize(("failing", "status"), [("profiler", 3), ("jzch", 1)])
def test_figures_are_saved_as_they_come_and_outlast_a_failure(
    module, monkeypatch, tmp_path, capsys, failing, status
):
    output = tmp_path / "results.json"
    ours = {"bandwidth": 1e12, "distinct": 1, "bytes": {"sgd": 1e9}, "sgd": 0.9e-3, "adam": 2e-3}

    def measure(contender, *_):
        if contender == "jzch":
            yield from ours.items()
        assert json.loads(output.read_text())["times"]["jzch"] == ours
        if contender == failing:
            yield "error", "the reason"

    monkeypatch.setattr(module("gpu.run"), "measure", measure)
    assert module("gpu.run").main(["--output", str(output)]) == status
    printed = capsys.readouterr().out
    for text in ("0.95 met", "1.35 MISSED", f"{failing} FAILED: the reason"):
        assert text in printed


def test_kernels_are_summed_by_name_over_the_streams_of_a_trace(module):
    def line(name, *events):
        events = [SimpleNamespace(name=each, duration_ns=ns) for each, ns in events]
        return SimpleNamespace(name=name, events=events)

    ours = "void jzch::cuda::(anonymous namespace)::LookupKernel<float, 4>(jzch::LookupCall, int)"
    sort = "void cub::detail::SortKernel<cub::detail::policy<int>::Policy900, false>(int*)"
    stream = line("Stream #7(Compute)", (ours, 2e3), *[(sort, 1e3)] * 8, (ours, 4e3))
    host = SimpleNamespace(name="/host:CPU", lines=[line("Stream sync", ("wait", 9e3))])
    device = SimpleNamespace(name="/device:GPU:0", lines=[stream, line("XLA Ops", ("call", 9e3))])

    summarize = module("gpu.profiler").summarize
    times = summarize(SimpleNamespace(planes=[host, device]), "gpu", calls=2)
    assert [*times] == ["SortKernel", "LookupKernel"]
    np.testing.assert_allclose(
        [[*each.values()] for each in times.values()], [[4, 4e-6], [1, 3e-6]]
    )
    with pytest.raises(RuntimeError, match="no kernels"):
        summarize(SimpleNamespace(planes=[host]), "gpu", calls=2)
