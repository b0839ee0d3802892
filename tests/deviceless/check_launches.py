"""What the CUDA library loads and launches, against the real CUB. No kernel runs."""

import dataclasses
import itertools
from pathlib import Path

import pytest
from deviceless.recording import Call, record

from jzch._base._format import Operation, Policy
from jzch._base._rules import RULES
from jzch.ffi import _library

pytestmark = pytest.mark.compiles


@pytest.fixture
def build():
    return Path(_library.find("cuda")).parent


def every_call(device):
    """CUB has other kernels for few keys than for many, and jzch for each width, type and bag."""
    calls = [Call(name) for name in ("lookup", "frozen", "locate", "merge", "move")]
    calls += [Call("lookup", on_host=True)]
    calls += [Call("write", rule=rule, bf16_values=b) for rule in RULES for b in (False, True)]
    calls += [Call("write", rule=rule, unaligned=True) for rule in RULES]
    calls += [Call("write", operation=operation) for operation in Operation]
    calls += [Call("write", eviction=policy, admission=1, hints=False) for policy in Policy]
    calls += [Call("write", timed=True), Call("write", stacks=9), Call("lookup", stacks=40)]
    batches = [(1, 1), (1024, 8), (8192, 1024), (2**20, 1), (2**20, 2**20)]
    return [
        dataclasses.replace(
            call, device=device, ids=ids, length=length, width=width, bf16=bf16, jagged=jagged
        )
        for call, (ids, length), width, bf16, jagged in itertools.product(
            calls, batches, (3, 128, 256), (False, True), (False, True)
        )
    ]


def kernels(calls, device):
    """Those that are loaded or launched, all of which must be on this device."""
    events = [event for call in calls for event in call]
    assert {event.device for event in events} == {device}
    return {event.kernel for event in events if event.kind != "memset"}


@pytest.mark.parametrize("device", [0, 1])
def test_initializing_loads_every_kernel_that_a_call_uses(build, device):
    """A kernel that loads at its first launch waits for the device, and so for a collective."""
    first = [Call("initialize", device=each) for each in (1 - device, device)]
    _, initialized, *calls = record(build, *first, *every_call(device))
    loaded, used = kernels([initialized], device), kernels(calls, device)
    assert used - loaded == set()
    # The calls reach all of jzch's own kernels, and both of CUB's ways to sort.
    assert {name for name in loaded - used if name.startswith("_ZN4jzch")} == set()
    for name in ("SingleTileKernel", "OnesweepKernel", "TilesKernel"):
        assert any(name in kernel for kernel in used), name


@pytest.mark.parametrize("device", [0, 1])
def test_a_probe_loads_one_kernel_on_its_own_device_and_launches_none(build, device):
    (events,) = record(build, Call("probe", device=device))
    assert [(event.kind, event.device) for event in events] == [("load", device)]


def test_a_device_is_initialized_once(build):
    events = record(build, *(Call("initialize", device=device) for device in (0, 0, 1, 0, 1)))
    assert [bool(each) for each in events] == [True, False, True, False, False]
