"""Runs a script's cases under compute-sanitizer, once a trial has shown that the tool can work."""

import re
import sys
from collections.abc import Sequence

from checking.commands import Shell
from checking.summary import StageError, Status

FOUND_ERRORS, POOLED = 86, 87
FINDING = r"^=+ (Invalid|Error|Warning: Race)"
SIDE_BY_SIDE = 4
FLAGS = {
    # CUB works in scratch that jzch sizes, so its kernels are checked too. XLA makes CUDA calls
    # that it expects to fail, and jzch checks its own.
    "memcheck": ["--kernel-name=kns=cub", "--padding=256", "--report-api-errors=no"],
    "racecheck": [],
}
# In a pool of XLA's, an access past one array lands unnoticed in the next. "platform" is such a
# pool in jax 0.10.2; "cuda_async" leaves each array to the driver, where the sanitizer sees it.
ALLOCATORS = {"memcheck": ["platform", "cuda_async"], "racecheck": ["default"]}
# It uses no jzch. For memcheck, it asks the driver whether a small array is in a large allocation.
TRIAL = f"""
import ctypes, sys, jax, numpy
array, size = jax.device_put(numpy.ones(256, numpy.float32)), ctypes.c_size_t()
assert float(array.sum()) == 256
if sys.argv[1] == "memcheck":
    RANGE_SIZE, address = 12, ctypes.c_uint64(array.unsafe_buffer_pointer())
    driver = ctypes.CDLL("libcuda.so.1")
    error = driver.cuPointerGetAttribute(ctypes.byref(size), RANGE_SIZE, address)
    print(array.nbytes, "bytes lie in an allocation of", size.value, "; CUDA status", error)
    sys.exit({POOLED} if error or size.value >= 2**20 else 0)
"""


def sanitize(shell: Shell, tool: str, script: str, **variables: str) -> str:
    command = ["compute-sanitizer", f"--tool={tool}", f"--error-exitcode={FOUND_ERRORS}"]
    command += ["--kernel-name=kns=jzch", "--launch-timeout=120", "--print-limit=20", *FLAGS[tool]]
    statuses = []
    for allocator in ALLOCATORS[tool]:
        variables["XLA_PYTHON_CLIENT_ALLOCATOR"] = allocator
        statuses.append(shell.run(*command, sys.executable, "-c", TRIAL, tool, **variables))
        if statuses[-1] == 0:
            break
    else:
        if POOLED in statuses:
            raise StageError(Status.NOT_RUN, "this jax pools arrays, which would hide an overrun")
        raise StageError(Status.NOT_RUN, "compute-sanitizer cannot run JAX on this device")

    count = run_cases(shell, command, script, **variables)
    return f"no errors in {count} cases, with XLA's {allocator} allocator"


def run_cases(shell: Shell, tool: Sequence[str], script: str, **variables: str) -> int:
    """Gives each case a process of its own, since compute-sanitizer can crash in a long one.

    A case passes only if it says that it finished, and its process then exits with 0.
    """
    start = shell.log.stat().st_size if shell.log.exists() else 0

    def logged(pattern: str) -> list[str]:
        return re.findall(pattern, shell.log.read_bytes()[start:].decode(errors="replace"), re.M)

    shell.check(sys.executable, script, "--list", **variables)
    if not (names := logged(r"^case (\w+)$")):
        raise StageError(Status.FAILED, f"{script} names no cases")
    statuses: dict[str, int] = {}
    try:
        for at in range(0, len(names), SIDE_BY_SIDE):
            batch = names[at : at + SIDE_BY_SIDE]
            commands = [[*tool, sys.executable, script, name] for name in batch]
            statuses |= zip(batch, shell.run_together(commands, **variables), strict=True)
    finally:  # A finding or a crash is a failure even if the time then ran out.
        all_zero = [*statuses.values()] == [0] * len(names)
        if FOUND_ERRORS in statuses.values() or (not all_zero and logged(FINDING)):
            raise StageError(Status.FAILED, "compute-sanitizer found errors")
        finished = logged(r"finished (\w+) on ")
        if ended := [
            f"{name} exited with status {status}{'' if name in finished else ' before its end'}"
            for name, status in statuses.items()
            if status != 0 or name not in finished
        ]:
            raise StageError(Status.FAILED, "; ".join(ended))
    return len(names)
