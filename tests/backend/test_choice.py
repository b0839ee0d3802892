"""Which backend a program gets, what the user is told, and `python -m jzch check`."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from support.harness import assert_same_bits

import jzch
from jzch import __main__, _self_test
from jzch._backend import _choice
from jzch._base._faults import explain
from jzch._shell import _check
from jzch.ffi import _id_arrays, _library, _probe

TABLE = jax.eval_shape(lambda: jzch.Table.create(10, 2))


def backend_for(*platforms):
    jax.clear_caches()
    traced = jax.jit(jzch.locate).trace(TABLE, jzch.ids([1]))
    text = traced.lower(lowering_platforms=platforms).as_text()
    signs = {"native": "@jzch_locate", "jax": "stablehlo.while"}
    first, *others = (name for name, sign in signs.items() if sign in text)
    return "both" if others else first


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    monkeypatch.delenv("JZCH_BACKEND", raising=False)
    monkeypatch.setattr(_choice, "_warned", set())
    _probe.obstacle.cache_clear()
    yield
    _probe.obstacle.cache_clear()
    jax.clear_caches()


@pytest.fixture
def unbuilt(monkeypatch):
    monkeypatch.setattr(_library, "find", lambda _: None)
    monkeypatch.setattr(_library, "load", _library.load.__wrapped__)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("setting", "platforms", "backend"),
    [
        ("", ["cpu"], "native"),
        ("auto", ["cpu"], "native"),
        ("native", ["cpu"], "native"),
        ("jax", ["cpu"], "jax"),
        ("jax", ["cuda"], "jax"),
        ("auto", ["tpu"], "jax"),
        ("auto", ["rocm"], "jax"),
        ("auto", ["tpu", "rocm"], "jax"),
        ("auto", ["cpu", "tpu"], "both"),
    ],
)
def test_the_setting_and_the_platform_decide_with_no_warning(
    monkeypatch, setting, platforms, backend
):
    monkeypatch.setenv("JZCH_BACKEND", setting)
    assert backend_for(*platforms) == backend


@pytest.mark.parametrize("setting", ["JAX", "cuda", "jax ", "1"])
def test_any_other_setting_is_an_error(monkeypatch, setting):
    monkeypatch.setenv("JZCH_BACKEND", setting)
    with pytest.raises(ValueError, match="JZCH_BACKEND must be one of 'auto', 'native', 'jax'"):
        backend_for("cpu")


@pytest.mark.parametrize(("platform", "command"), [("cpu", "install"), ("cuda", "JZCH_CUDA=ON")])
def test_falling_back_warns_once_with_the_command_that_builds_the_kernels(
    unbuilt, platform, command
):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [backend_for(platform) for _ in range(2)] == ["jax", "jax"]
    (text,) = (str(each.message) for each in seen)
    assert all(part in text for part in (f"JAX backend on {platform}", "pip install", command))


@pytest.mark.parametrize(
    ("platform", "error", "text"),
    [
        ("cpu", ImportError, "not built.*pip install"),
        ("cuda", NotImplementedError, "pip install .*JZCH_CUDA=ON"),
        ("tpu", NotImplementedError, "no kernels for tpu.*Unset JZCH_BACKEND"),
        ("rocm", NotImplementedError, "no kernels for rocm"),
    ],
)
def test_native_where_it_is_not_built_is_an_error(unbuilt, monkeypatch, platform, error, text):
    monkeypatch.setenv("JZCH_BACKEND", "native")
    with pytest.raises(error, match=text):
        backend_for(platform)


@pytest.fixture
def installed_without(unbuilt, monkeypatch, tmp_path):
    """Takes the words that the build left in place of the libraries."""
    monkeypatch.setattr(jzch.ffi, "__path__", [str(tmp_path), *jzch.ffi.__path__])
    return (tmp_path / "unbuilt.txt").write_text


def report_of_check(monkeypatch, capsys):
    monkeypatch.setattr(_self_test, "run", lambda: _self_test.SelfTestResult({}, {}))
    monkeypatch.setattr(sys, "argv", ["jzch", "check"])
    with pytest.raises(SystemExit) as stopped:
        __main__.main()
    assert not stopped.value.code
    return capsys.readouterr().out


def test_an_installation_with_no_compiler_says_so(installed_without, monkeypatch, capsys):
    installed_without("no compiler")
    cause = r"no C\+\+ compiler was found.*pip install --force-reinstall"
    with pytest.warns(RuntimeWarning, match=f"JAX backend on cpu.*{cause}"):
        assert backend_for("cpu") == "jax"
    assert re.search(cause, report_of_check(monkeypatch, capsys))
    with pytest.raises(ImportError, match=cause):
        jzch.ffi.register()


@pytest.mark.filterwarnings("error")
def test_an_installation_that_asked_for_no_kernels_is_not_warned(
    installed_without, monkeypatch, capsys
):
    installed_without("turned off")
    assert backend_for("cpu") == backend_for("cuda") == "jax"
    assert "as jzch was installed with JZCH_NATIVE=OFF" in report_of_check(monkeypatch, capsys)
    with pytest.raises(ImportError, match=r"Tiers need.*JZCH_NATIVE=OFF"):
        _library.load_host()


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for CUDA 13.0's library, and gives this process the third to fifth of the cards."""
    library, load, find = mock.MagicMock(), _library.load, _library.find
    library.jzch_runtime_version.return_value = 13000
    library.jzch_driver_version.return_value = 12040
    library.jzch_probe.return_value = None
    monkeypatch.setattr(_library, "find", lambda kind: "it" if kind == "cuda" else find(kind))
    monkeypatch.setattr(_library, "load", lambda kind: library if kind == "cuda" else load(kind))
    kinds = {2: ("H100", "9.0"), 3: ("H100", "9.0"), 4: ("Tesla T4", "7.5")}
    cards = [
        mock.Mock(local_hardware_id=number, device_kind=kind, compute_capability=capability)
        for number, (kind, capability) in kinds.items()
    ]
    library.cards = mock.Mock(return_value=cards)
    monkeypatch.setattr(_probe, "jax", mock.Mock(local_devices=library.cards))
    return library


def fail_on_the_t4(cuda, failure):
    cuda.jzch_probe.side_effect = lambda device: failure.encode() if device == 4 else None


@pytest.mark.filterwarnings("error")
def test_one_card_of_each_architecture_is_probed_once_and_only_for_cuda(cuda):
    assert backend_for("cpu") == "native"
    cuda.jzch_probe.assert_not_called()
    assert [backend_for("cuda") for _ in range(2)] == ["native", "native"]
    assert sorted(call.args for call in cuda.jzch_probe.mock_calls) == [(2,), (4,)]


@pytest.mark.filterwarnings("error")
def test_a_machine_with_no_card_lowers_for_the_kernels_and_probes_nothing(cuda):
    cuda.cards.side_effect = RuntimeError("Unknown backend cuda")
    assert backend_for("cuda") == "native"
    cuda.jzch_probe.assert_not_called()


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        ("cudaErrorNoKernelImageForDevice", "not built for its architecture.*supports sm_75"),
        ("cudaErrorInsufficientDriver", r"CUDA 13\.0, but the driver supports only CUDA 12\.4"),
        ("cudaErrorUnsupportedPtxVersion", "cannot compile their PTX.*Upgrade the driver"),
        ("cudaErrorUnknown", "nvidia-smi"),
    ],
)
def test_a_card_that_cannot_run_the_kernels_gets_the_jax_backend(
    cuda, monkeypatch, failure, advice
):
    fail_on_the_t4(cuda, failure)
    expected = rf"Tesla T4 \(sm_75\).*{advice}.*CUDAARCHS=75 pip install"
    with pytest.warns(RuntimeWarning, match=f"JAX backend on cuda.*{expected}") as seen:
        assert [backend_for("cuda"), backend_for("cpu", "cuda")] == ["jax", "both"]
    (warning,) = seen
    assert failure in str(warning.message)
    monkeypatch.setenv("JZCH_BACKEND", "native")
    with pytest.raises(RuntimeError, match=f"JZCH_BACKEND is native.*{expected}"):
        backend_for("cuda")
    assert backend_for("cpu") == "native"


def test_check_shows_a_card_that_cannot_run_the_kernels(cuda, monkeypatch, capsys):
    fail_on_the_t4(cuda, "cudaErrorNoKernelImageForDevice")
    monkeypatch.setattr(_check, "_platforms", lambda: [("cuda", jax.devices()[:1])])
    report = report_of_check(monkeypatch, capsys)
    assert re.search("the jax backend, as its kernels cannot run here\n.*CUDAARCHS=75", report)
    assert ("jax on cuda" in report, "native on cuda" in report) == (True, False)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_library_that_cannot_be_loaded_gives_way_to_the_jax_backend(
    monkeypatch, tmp_path, platform
):
    (tmp_path / "damaged.so").write_text("no library")
    monkeypatch.setenv(f"JZCH_{platform.upper()}_LIBRARY", str(tmp_path / "damaged.so"))
    load = _library.load
    anew = {platform: load.__wrapped__}
    monkeypatch.setattr(_library, "load", lambda kind: anew.get(kind, load)(kind))
    cause = r"damaged\.so cannot be loaded \(.+\).*pip install"
    with pytest.warns(RuntimeWarning, match=f"JAX backend on {platform}.*{cause}"):
        assert backend_for(platform) == "jax"
    if platform == "cuda":  # A server on the CPU goes on.
        with pytest.warns(RuntimeWarning, match=cause):
            jzch.ffi.register()
    monkeypatch.setenv("JZCH_BACKEND", "native")
    with pytest.raises(ImportError, match=cause):
        backend_for(platform)


def test_kernels_that_are_newer_than_jaxlib_give_way_to_the_jax_backend(monkeypatch):
    monkeypatch.setattr(_library, "load", _library.load.__wrapped__)
    monkeypatch.setattr(_library, "_ffi_version", lambda: (0, 0))
    with pytest.warns(RuntimeWarning, match="JAX backend on cpu.*newer jaxlib"):
        assert backend_for("cpu") == "jax"
    with pytest.raises(ImportError, match="newer jaxlib"):
        jzch.ffi.register()


def test_check_says_whether_nnx_can_be_imported(monkeypatch, capsys):
    assert "NNX: can be imported" in report_of_check(monkeypatch, capsys)
    monkeypatch.delitem(sys.modules, "jzch.nnx")
    monkeypatch.delattr("flax.nnx")
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    assert "NNX: jzch.nnx needs flax.nnx, which cannot" in report_of_check(monkeypatch, capsys)


def test_without_the_host_library_ids_and_bags_are_the_same(rng, monkeypatch):
    keys, lengths = rng.integers(2**64, size=90, dtype=np.uint64), [0, 50, 0, 0, 39, 1]

    def made():
        return (
            jzch.ids(keys.reshape(9, 10)),
            jzch.ids(keys[0]),
            jzch.bags(keys, lengths, pad_to=96),
            jzch.bags([]),
        )

    expected = made()
    monkeypatch.setattr(_id_arrays, "_library", lambda: None)
    assert_same_bits(made(), expected)


def test_without_the_host_library_a_tier_is_refused(unbuilt):
    with pytest.raises(ImportError, match=r"Tiers need a library for the host.*pip install"):
        jzch.tiers.Tier(jzch.tiers.HostStore())


def test_python_explains_each_fault_in_the_kernels_words():
    native = _library.load("cpu")["jzch_explain"]
    native.restype = ctypes.c_char_p
    assert [explain(fault) for fault in range(12)] == [native(n).decode() for n in range(12)]


@pytest.mark.slow
def test_check_compares_the_backends_that_are_present(tmp_path):
    command = [sys.executable, "-m", "jzch", "check"]
    lines = subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()
    assert f"jax {jax.__version__}" in lines[1]
    assert "cpu: 8 x cpu; the native backend, as its kernels are built" in lines
    assert "jax on cpu: agrees with NumPy and with native on cpu" in lines
    assert lines[-1] == "PASSED"


@pytest.mark.slow
def test_a_copy_with_no_library_at_all_trains_and_says_why_it_is_slow(tmp_path):
    shutil.copytree(
        Path(jzch.__file__).parent, tmp_path / "jzch", ignore=shutil.ignore_patterns("*.so")
    )
    # Without -S, an editable install would be imported in its place.
    settings = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    }
    command = [sys.executable, "-S", "-m", "jzch", "check"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=settings)
    assert "the jax backend, as its kernels are not built" in done.stdout
    assert done.stdout.endswith("jax on cpu: agrees with NumPy\nPASSED\n")


@pytest.mark.parametrize("fault", ["the vectors", "the rows", "NumPy", "an error"])
def test_check_fails_on_a_mismatch(monkeypatch, capsys, fault):
    def run():
        values = {"the rows": np.arange(3), "the vectors": np.ones(3)}
        expected = {"the vectors": np.ones(3) + (fault == "NumPy")}
        if _choice.choice_for("cpu").backend == "jax":
            if fault == "an error":
                raise RuntimeError("an error")
            values = {name: each + (name == fault) for name, each in values.items()}
        return _self_test.SelfTestResult(values, expected)

    monkeypatch.setattr(_self_test, "run", run)
    monkeypatch.setattr(sys, "argv", ["jzch", "check"])
    with pytest.raises(SystemExit) as stopped:
        __main__.main()
    *_, report, verdict = capsys.readouterr().out.splitlines()
    assert (stopped.value.code, verdict) == (1, "FAILED")
    assert fault in report
    assert "agrees" not in report
