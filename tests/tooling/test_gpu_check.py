"""The logic of `make gpu-check`, with stand-ins for the GPU, the compiler and the sanitizer."""

import importlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
from support import ROOT

SCRIPTS = ROOT / "scripts"
with mock.patch.object(sys, "path", [str(SCRIPTS), *sys.path]):
    gpu_check = importlib.import_module("gpu_check")
    from checking import build, sanitizer, stages, testing
    from checking.commands import Shell
    from checking.device import Device
    from checking.summary import StageError, Status

GPU = Device("gpu", "stand-in", "90", 1, "0")
CPU = GPU._replace(platform="cpu")
ALL = [*gpu_check.LIMITS]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the check with stages that raise the errors given. Returns what it said and ran."""
    monkeypatch.setattr(gpu_check, "build_folder", lambda _: tmp_path)
    monkeypatch.setattr(gpu_check, "fingerprint", lambda *_: "sources")

    def run(*arguments, device=GPU, **errors):
        stand_in = mock.Mock()
        for name in ALL:
            getattr(stand_in, name).configure_mock(side_effect=errors.get(name), return_value="")
        monkeypatch.setattr(gpu_check, "Stages", lambda *_: stand_in)
        monkeypatch.setattr(gpu_check, "find_device", mock.Mock(side_effect=[device]))
        status = gpu_check.main(["--logs", str(tmp_path / "logs"), *arguments])
        verdict = (tmp_path / "logs" / "summary.txt").read_text().splitlines()[-1]
        return status, verdict, [call[0] for call in stand_in.mock_calls]

    return run


def test_it_passes_after_every_stage_in_order_of_value(check):
    status, verdict, ran = check()
    assert (status, verdict) == (0, "PASSED: every stage.")
    assert (ran[:3], sorted(ran)) == (["build", "quick", "benchmark"], sorted(ALL))


@pytest.mark.parametrize(
    "error", [StageError(Status.NOT_RUN, ""), StageError(Status.UNFINISHED, ""), KeyError()]
)
def test_a_stage_without_a_result_leaves_it_incomplete_and_a_failure_fails_it(check, error):
    assert check(memcheck=error)[:2] == (3, "INCOMPLETE: no result from memcheck.")
    status, verdict, ran = check(memcheck=error, quick=StageError(Status.FAILED, ""))
    assert (status, verdict, len(ran)) == (1, "FAILED: quick.", len(ALL))


def test_a_stage_alone_builds_first_and_is_incomplete(check):
    check()
    status, verdict, ran = check("--stages", "benchmark")
    assert (status, verdict.split(":")[0], ran) == (3, "INCOMPLETE", ["build", "benchmark"])


def test_nothing_runs_without_a_build_a_gpu_or_time(check):
    assert check(build=StageError(Status.FAILED, "")) == (1, "FAILED: build.", ["build"])
    assert check("--within", "0")[::2] == (3, ["build"])
    check()
    status, verdict, ran = check(device=StageError(Status.NOT_RUN, "no GPU"))
    assert (status, verdict.split(":")[0], ran) == (3, "INCOMPLETE", [])


def test_a_rehearsal_never_passes(check):
    status, verdict, ran = check("--rehearse-on-cpu", device=CPU)
    assert (status, verdict.split(":")[0], len(ran)) == (3, "INCOMPLETE", len(ALL))


def test_resuming_keeps_only_what_last_passed_on_the_same_sources(check, monkeypatch):
    check()
    check("--stages", "quick", quick=StageError(Status.FAILED, ""))
    assert check("--resume") == (0, "PASSED: every stage.", ["build", "quick"])
    monkeypatch.setattr(gpu_check, "fingerprint", lambda *_: "other sources")
    assert len(check("--resume")[2]) == len(ALL)


KILLED = """
import os, pathlib, signal, sys, gpu_check
from checking.device import Device
gpu_check.build_folder = lambda _: pathlib.Path(sys.argv[1])
gpu_check.find_device = lambda *_: Device("gpu", "stand-in", "90", 1, "0")
gpu_check.Stages.build = gpu_check.Stages.quick = lambda _: "its note"
gpu_check.Stages.benchmark = lambda _: os.kill(os.getpid(), signal.SIGKILL)
gpu_check.main(["--logs", sys.argv[1]])
"""


def test_a_kill_leaves_the_finished_results(tmp_path):
    (tmp_path / "summary.txt").write_text("PASSED: every stage.")
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=SCRIPTS)
    assert killed.returncode == -signal.SIGKILL
    lines = [" ".join(line.split()) for line in (tmp_path / "summary.txt").read_text().splitlines()]
    assert lines[2] == "quick passed 0 s its note"
    assert lines[3].startswith("benchmark unfinished")
    assert lines[4] == "hardware not run 0 s not reached"
    assert lines[-1].startswith("INCOMPLETE")


def shell_in(folder, seconds=60):
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return Shell(folder, {"PATH": path}, folder / "stage.log", time.monotonic() + seconds)


def outcome(function, *arguments):
    try:
        return Status.PASSED, function(*arguments)
    except StageError as error:
        return error.status, str(error)


class Impatient(Shell):
    """Its time runs out once the log says so, however slow the machine."""

    def _start(self, command, variables):
        process, limit = super()._start(command, variables), time.monotonic() + 60
        while process.poll() is None and "\nhangs" not in self.log.read_text():
            assert time.monotonic() < limit
            time.sleep(0.02)
        return process


def impatient_in(folder):
    return Impatient(**vars(shell_in(folder, 0)))


def write_tests(folder, *bodies):
    tests = (f"def test_{i}(capfd):\n    {body}\n" for i, body in enumerate(bodies))
    (folder / "test_it.py").write_text("import os, pytest, time\n" + "".join(tests))
    return ["test_it.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "status", "note"),
    [
        ("pass", Status.PASSED, "3 passed"),
        ("pytest.skip('needs 2 devices')", Status.PASSED, "1 left out (needs 2 devices)"),
        ("pytest.skip('needs data')", Status.FAILED, "1 skipped; see test_it.py::test_2"),
        ("pytest.xfail('known')", Status.FAILED, "1 skipped"),
        ("assert False", Status.FAILED, "1 failed"),
        ("os._exit(0)", Status.FAILED, "1 unfinished"),
        ("os._exit(9)", Status.FAILED, "status 9"),
        ("pass\npytest.importorskip('absent')", Status.FAILED, "1 skipped"),
        ("pass\nimport absent", Status.NOT_RUN, "test_it.py needs absent"),
        ("pass\n1 / 0", Status.FAILED, "1 failed"),
    ],
)
def test_tests_pass_only_if_all_of_them_ran(tmp_path, body, status, note):
    selection = write_tests(tmp_path, "pass", "pass", body)
    actual = outcome(testing.run_tests, shell_in(tmp_path), GPU, 2, selection)
    assert actual[0] == status
    assert note in actual[1]


@pytest.mark.parametrize(
    ("first", "status", "logged"),
    [("pass", Status.UNFINISHED, "PASSED"), ("assert 1 == 2", Status.FAILED, "assert 1 == 2")],
)
def test_tests_that_run_out_of_time_keep_their_results(tmp_path, first, status, logged):
    hang = "with capfd.disabled(): print('hangs', flush=True); time.sleep(60)"
    shell, selection = impatient_in(tmp_path), write_tests(tmp_path, first, hang)
    actual = outcome(testing.run_tests, shell, GPU, 1, selection)
    assert (actual[0], "1 unfinished" in actual[1]) == (status, True)
    assert logged in shell.log.read_text()


def test_a_skip_is_allowed_only_where_its_reason_holds():
    assert not testing.may_skip("needs 2 devices", GPU._replace(count=2))
    assert not testing.may_skip("needs a GPU", GPU)
    assert testing.may_skip("needs a GPU", CPU)
    assert outcome(testing.judge, [], GPU, None) == (Status.FAILED, "no tests")


def write_tool(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


POOLS = f"[ $XLA_PYTHON_CLIENT_ALLOCATOR = cuda_async ] || exit {sanitizer.POOLED}"


FINISH = 'echo "finished $name on a stand-in"'
CASES = [f"number_{i}" for i in range(sanitizer.SIDE_BY_SIDE + 2)]


def sanitized(shell, trial, case, cases=CASES):
    """The stand-in for the tool runs these commands in place of the trial, and of each case."""
    (shell.folder / "cases.py").write_text("".join(f"print('case {name}')\n" for name in cases))
    script = f'for name; do :; done; case "$*" in *cases.py*) {case};; *) {trial};; esac'
    write_tool(shell.folder, "compute-sanitizer", script)
    return outcome(sanitizer.sanitize, shell, "memcheck", "cases.py")


@pytest.mark.parametrize(
    ("trial", "case", "status", "note"),
    [
        (":", FINISH, Status.PASSED, f"in {len(CASES)} cases, with XLA's platform"),
        (POOLS, f"{POOLS}; {FINISH}", Status.PASSED, "cuda_async"),
        (f"exit {sanitizer.POOLED}", FINISH, Status.NOT_RUN, "pools"),
        ("echo ========= Error: Device not supported; exit 1", ":", Status.NOT_RUN, "this device"),
        (":", f"{FINISH}; exit {sanitizer.FOUND_ERRORS}", Status.FAILED, "found errors"),
        (":", "echo hangs; sleep 60", Status.UNFINISHED, "out of time"),
        (":", "echo ========= Invalid read; echo hangs; sleep 60", Status.FAILED, "found errors"),
    ],
)
def test_a_sanitizer_that_cannot_work_is_told_from_a_fault(tmp_path, trial, case, status, note):
    actual = sanitized(impatient_in(tmp_path), trial, case)
    assert actual[0] == status
    assert note in actual[1]


@pytest.mark.parametrize(
    ("death", "note"),
    [
        ("kill -KILL $$", "status -9 before its end"),
        ("exit 0", "status 0 before its end"),
        (f"{FINISH}; exit 1", "status 1"),
    ],
)
def test_a_case_whose_process_dies_fails_by_name_and_the_others_still_run(tmp_path, death, note):
    shell = shell_in(tmp_path)
    case = f"echo $$ >> processes; if [ $name = number_1 ]; then {death}; fi; {FINISH}"
    assert sanitized(shell, ":", case) == (Status.FAILED, f"number_1 exited with {note}")
    assert len(set((tmp_path / "processes").read_text().split())) == len(CASES)
    assert [path.name for path in tmp_path.glob("*.log")] == ["stage.log"]


def test_a_death_fails_the_stage_even_if_time_then_runs_out(tmp_path):
    case = f"case $name in number_0) exit 1;; {CASES[-1]}) echo hangs; sleep 60;; esac; {FINISH}"
    status, note = sanitized(impatient_in(tmp_path), ":", case)
    assert (status, note) == (Status.FAILED, "number_0 exited with status 1 before its end")


def test_a_script_with_no_cases_does_not_pass(tmp_path):
    assert sanitized(shell_in(tmp_path), ":", FINISH, [])[0] == Status.FAILED


@pytest.mark.slow
def test_the_real_script_names_and_finishes_its_cases_as_the_check_expects(tmp_path):
    """The stand-in for the tool runs one of them."""
    script = f'for name; do :; done; [ $name = dropping ] && exec "$@"; {FINISH}'
    write_tool(tmp_path, "tool", script)
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    shell = Shell(tmp_path, os.environ | {"PYTHONPATH": paths}, tmp_path / "log", math.inf)
    assert sanitizer.run_cases(shell, ["./tool"], ROOT / "tests/support/every_kernel.py") > 10
    assert "finished dropping on a stand-in" not in shell.log.read_text()


def test_a_missing_tool_is_no_fault(tmp_path):
    expected = Status.NOT_RUN, "absent-tool is not on PATH"
    assert outcome(shell_in(tmp_path).run, "absent-tool") == expected


@pytest.mark.parametrize(
    ("errors", "exit_status", "status"),
    [
        ({}, 0, Status.PASSED),
        ({}, 1, Status.FAILED),
        ({"profiler": ["no CUPTI"]}, 3, Status.UNFINISHED),
        ({"jzch": ["wrong"]}, StageError(Status.UNFINISHED, ""), Status.FAILED),
    ],
)
def test_only_jzch_can_fail_the_benchmark(tmp_path, errors, exit_status, status):
    def run(*command, **_):
        command[command.index("--output") + 1].write_text(json.dumps({"errors": errors}))
        return mock.Mock(side_effect=[exit_status])()

    shell = mock.Mock(log=tmp_path / "benchmark.log", run=run)
    assert outcome(stages.Stages(shell, GPU).benchmark)[0] == status


def test_it_compiles_again_only_after_a_change_or_a_failure(tmp_path, monkeypatch):
    monkeypatch.delenv("JZCH_CUDA", raising=False)
    source, module = tmp_path / "csrc" / "a.cc", tmp_path / "jzch" / "__init__.py"
    for path in (source, module):
        path.parent.mkdir()
        path.write_text("")
    cmake = '[ $1 = -S ] || exit 0; mkdir -p "$4"; echo >> compiled; ! grep -q wrong csrc/a.cc'
    write_tool(tmp_path, "cmake", cmake)
    shell, folder = shell_in(tmp_path), tmp_path / "build"
    monkeypatch.setattr(build, "CHECK_IMPORT", "")

    def compilations(status=Status.PASSED, device=CPU):
        assert outcome(build.build, shell, device, folder, 1)[0] == status
        return len((tmp_path / "compiled").read_text())

    assert [compilations(), compilations()] == [1, 1]
    module.write_text("new = True")
    assert compilations() == 1
    assert (folder / "site" / "jzch" / "__init__.py").read_text() == "new = True"
    assert compilations(device=CPU._replace(jax="1")) == 2
    source.write_text("wrong")
    os.utime(source, (0, 0))
    assert [compilations(Status.FAILED), compilations(Status.FAILED)] == [3, 4]
