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
    output = tmp_path / "results.json"
    arguments = ["--small", "--output", str(output), "--beside", "profiler", "jax"]
    assert module("gpu.run").main(arguments) == 0
    results, table = json.loads(output.read_text()), capsys.readouterr().out
    for case in module("gpu.models").CASES:
        assert f"{case:<13}{results['times']['jzch'][case] * 1e3:>8.3f}" in table
        assert max(each["launches"] for each in results["kernels"]["jzch"][case].values()) >= 1
    assert results["times"]["jax"].keys() == {"sgd", "adam", "lookup"}
    assert "SMALL RUN" in table


def faster(rule):
    return lambda rate: rule(rate * 1.3)


def reversed_lengths(make):
    return lambda columns, lengths, pad_to: make(
        columns, {name: own[::-1] for name, own in lengths.items()}, pad_to
    )


def only_the_first_version(publisher):
    class Stale(publisher):
        def publish(self, tree):
            self.publish = lambda _: None
            return super().publish(tree)

    return Stale


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("case", "owner", "name", "wrong", "message"),
    [
        ("sgd", "jzch.optim", "sgd", faster, "the update"),
        ("adam", "jzch.optim", "adam", lambda _: jzch.optim.sgd, "the update"),
        ("adagrad_bf16", "jzch.optim", "rowwise_adagrad", faster, "the update"),
        ("locate", "jzch", "locate", lambda old: lambda *given: old(*given) // 2, "the output"),
        ("top_k_one", "jzch", "top_k", lambda old: lambda t, q, k: old(t, -q, k), "the ids"),
        ("refresh", "jzch.serving", "Publisher", only_the_first_version, "the output"),
        slow("odd_widths", "jzch", "batch", reversed_lengths, "the output"),
        slow("dlrm", "jzch.optim", "rowwise_adagrad", faster, "the update"),
    ],
)
def test_a_wrong_result_is_not_timed(
    module, monkeypatch, tmp_path, case, owner, name, wrong, message
):
    monkeypatch.setattr(module(owner), name, wrong(getattr(module(owner), name)))
    work = module("gpu.workload").Workload.of(case, True, tmp_path)
    with pytest.raises(AssertionError, match=message):
        module("gpu.worker").preparation(case)(work)


def test_batches_are_drawn_once_and_fit_their_tables(module, monkeypatch, tmp_path):
    workload = module("gpu.workload").Workload
    first = workload.of("mlperf", True, tmp_path).batches
    jagged = workload.of("mixed_jagged", True, tmp_path)
    for batch in jagged.batches:
        assert batch.lengths.sum(1).tolist() == [len(own) for own in batch.rows]
        assert batch.lengths.std() > 5
        for own, table in zip(batch.rows, jagged.model.tables, strict=True):
            assert 0 <= own.min() < own.max() < table.rows
    monkeypatch.delattr(workload, "_draw")
    np.testing.assert_equal(workload.of("mlperf_bf16", True, tmp_path).batches, first)


def test_a_case_that_fails_does_not_stop_the_next(module, monkeypatch, tmp_path, capsys):
    worker = module("gpu.worker")

    def measure(case, _):
        worker.emit("times", "jzch", case, {"adam": 2.0}[case])

    monkeypatch.setitem(worker.START, "jzch", lambda _: measure)
    worker.main(["jzch", str(tmp_path), "sgd", "adam", "--small"])
    lines = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert lines == [["errors", "jzch", "sgd", "KeyError: 'sgd'"], ["times", "jzch", "adam", 2.0]]


@pytest.mark.parametrize(("failing", "status"), [("fbgemm", 3), ("jzch", 1)])
def test_figures_are_saved_as_they_come_and_outlast_a_failure(
    module, monkeypatch, tmp_path, capsys, failing, status
):
    output, asked = tmp_path / "results.json", {}
    times = {"jzch": {"dlrm": 2e-3, "mlperf": 0.5e-3}, "fbgemm": {"mlperf": 0.8e-3}}
    kernels = {name: {"launches": 2, "seconds": 1e-4} for name in ("Longest", "Shortest")}

    def measure(contender, _folder, *cases):
        asked[contender] = cases
        yield "about", contender, "bandwidth", 1e12
        yield "kernels", contender, "mlperf", kernels
        yield from (("times", contender, *pair) for pair in times[contender].items())
        assert json.loads(output.read_text())["times"][contender] == times[contender]
        if contender == failing:
            yield "errors", contender, "sgd", "the reason"

    run = module("gpu.run")
    monkeypatch.setattr(run, "measure", measure)
    arguments = ["--cases", "sgd", "mlperf", "dlrm", "--beside", "fbgemm", "--kernels", "1"]
    assert run.main([*arguments, "--output", str(output)]) == status
    assert asked == {"jzch": ("dlrm", "mlperf", "sgd"), "fbgemm": ("mlperf",)}
    printed = " ".join(capsys.readouterr().out.split())
    assert "mlperf 0.500 0.200 4 0.680 met 0.800 1.60x" in printed
    assert "dlrm 2.000 - - 1.200 MISSED - -" in printed
    assert f"{failing} FAILED: sgd: the reason" in printed
    assert (printed.count("Longest"), printed.count("Shortest")) == (2, 0)
    assert run.main(["--show", str(output)]) == status
    assert capsys.readouterr().out.count("Shortest") == 2


def test_a_peer_that_is_not_installed_is_left_out(module, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "torch")
    assert module("gpu.run").parse_options([]).beside == ["profiler", "jax", "portable", "torch"]


def test_kernels_are_summed_by_name_over_the_streams_of_a_trace(module):
    def line(name, *events):
        events = [SimpleNamespace(name=each, duration_ns=ns) for each, ns in events]
        return SimpleNamespace(name=name, events=events)

    ours = "void jzch::cuda::(anonymous namespace)::LookupKernel<float, 4>(jzch::LookupCall, int)"
    sort = "void cub::detail::SortKernel<cub::detail::policy<int>::Policy900, false>(int*)"
    stream = line("Stream #7(Compute)", (ours, 2e3), *[(sort, 1e3)] * 8, (ours, 4e3))
    host = SimpleNamespace(name="/host:CPU", lines=[line("Stream sync", ("wait", 9e3))])
    device = SimpleNamespace(name="/device:GPU:0", lines=[stream, line("XLA Ops", ("call", 9e3))])

    profiler = module("gpu.profiler")

    def summarize(*planes):
        return profiler.summarize(profiler.jax_launches(SimpleNamespace(planes=planes), "gpu"), 2)

    times = summarize(host, device)
    assert [*times] == ["SortKernel", "LookupKernel"]
    np.testing.assert_allclose(
        [[*each.values()] for each in times.values()], [[4, 4e-6], [1, 3e-6]]
    )
    with pytest.raises(RuntimeError, match="no kernels"):
        summarize(host)
