"""Runs a script under compute-sanitizer, once a trial has shown that the tool can work."""

import re
import sys

from checking.commands import Shell
from checking.summary import StageError, Status

FOUND_ERRORS, POOLED = 86, 87
FINDING = re.compile(rb"^=+ (Invalid|Error|Warning: Race)", re.MULTILINE)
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

    start, status = shell.log.stat().st_size, None
    try:
        status = shell.run(*command, sys.executable, script, **variables)
    finally:  # A finding is a failure even if the time then ran out.
        logged = status != 0 and FINDING.search(shell.log.read_bytes(), start)
        if logged or status == FOUND_ERRORS:
            raise StageError(Status.FAILED, "compute-sanitizer found errors")
    if status != 0:
        raise StageError(Status.FAILED, f"{script} exited with status {status}")
    return f"no errors, with XLA's {allocator} allocator"
