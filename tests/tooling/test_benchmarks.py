import importlib
import json

import pytest
from support import ROOT


class InProcess:
    """Stands in for a contender's process, which would spend seconds on importing JAX again."""

    def __init__(self, name, tables):
        self.name = name
        self._contender = importlib.import_module(f"contenders.{name}").Contender(tables)

    def send(self, *request):
        kind, *arguments = json.loads(json.dumps(request))
        answer = importlib.import_module("harness.worker").REQUESTS[kind]
        self._reply = json.dumps(answer(self._contender, *arguments))

    def receive(self):
        return json.loads(self._reply)

    def ask(self, *request):
        self.send(*request)
        return self.receive()


@pytest.mark.heavy
def test_peers_are_timed_only_if_they_agree_with_jzch(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    run = importlib.import_module("run")
    start = run.Worker  # The floor needs no JAX, so it has a real process.
    monkeypatch.setattr(
        run, "Worker", lambda *given: start(*given) if "floor" in given else InProcess(*given[:2])
    )
    output = tmp_path / "results.json"
    output.write_text(json.dumps({"earlier": {"kept": True}, "jax-zipf": "stale"}))
    options = ["--small", "--turns", "1", "--output", str(output)]
    run.main(["floor-zipf", "jax-zipf", *options])

    results, printed = json.loads(output.read_text()), capsys.readouterr().out
    assert results["earlier"] == {"kept": True}
    for name, peer in [("floor", "floor"), ("jax", "jax_scatter"), ("jax", "optax_dense")]:
        timings, speeds = (results[f"{name}-zipf"][part] for part in ("timings", "speeds"))
        assert f"{peer} agrees to" in printed
        assert speeds[peer]["ratio"] == pytest.approx(timings[peer]["ms"] / timings["jzch"]["ms"])

    monkeypatch.setattr("contenders.jax_scatter.update", lambda *arrays: arrays[:3])  # No learning.
    with pytest.raises(SystemExit, match="jax_scatter differs from jzch"):
        run.main(["jax-zipf", *options])
    assert json.loads(output.read_text()) == results
