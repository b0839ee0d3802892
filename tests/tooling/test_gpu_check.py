"""`make gpu-check` never passes without a GPU, or after a stage that failed."""

import runpy

import pytest
from support import ROOT


def test_it_needs_a_gpu_and_goes_on_after_a_failed_stage(tmp_path, monkeypatch):
    script = runpy.run_path(str(ROOT / "scripts/gpu_check.py"))
    for kind in ("cpu", "host"):
        (tmp_path / f"libjzch_{kind}.so").touch()
    stand_ins = {
        "backends": lambda stage: stage.run("sh", "-c", "echo wrong; exit 5"),
        "memcheck": lambda stage: stage.run("absent-tool"),
        "kernels": lambda stage: stage.run("sh", "-c", 'ls "$JZCH_CPU_LIBRARY"'),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(script["Stage"], name, stand_in)
    arguments = ["", f"--libraries={tmp_path}", f"--logs={tmp_path}", "--stages", *stand_ins]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("sys.argv", arguments)
    with pytest.raises(SystemExit, match="JAX finds no GPU"):
        script["main"]()

    monkeypatch.setattr("sys.argv", [*arguments, "--rehearse-on-cpu"])
    with pytest.raises(SystemExit, match=r"FAILED in a rehearsal on the CPU: backends, memcheck\."):
        script["main"]()
    assert "wrong\nExit status 5" in (tmp_path / "backends.log").read_text()
    assert "absent-tool" in (tmp_path / "memcheck.log").read_text()
    assert (tmp_path / "kernels.log").read_text().endswith("jzch/ffi/libjzch_cpu.so\n")
