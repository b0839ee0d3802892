"""Runs functions in real processes, which are always ended and never waited for without limit."""

import contextlib
import multiprocessing
import socket
import time
from multiprocessing.connection import wait

import jax

LIMIT = 300  # Seconds. Only a process that hangs comes near it.

# Importing costs more than most children's work, so they are forked from a server that has
# imported the libraries. It has not started JAX's backend, whose threads a fork would lose.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["jzch.nnx", "jzch.checkpoint", "optax", "orbax.checkpoint", "pandas", "pytest"]
)


def _main(function, args, devices, alone, pipe):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    # With jax 0.12.1, a step hangs if one process loads it from the cache and another compiles it.
    jax.config.update("jax_enable_compilation_cache", alone)
    pipe.send(function(pipe, *args))
    # Exiting now would break a collective that the other processes have yet to finish.
    if not alone:
        pipe.poll(LIMIT)


@contextlib.contextmanager
def start(function, *args, devices, alone=True):
    """Calls `function(pipe, *args)` and sends its result. Yields the process and the other end."""
    ours, theirs = _context.Pipe()
    process = _context.Process(
        target=_main, args=(function, args, devices, alone, theirs), daemon=True
    )
    with ours:
        with theirs:
            process.start()
        try:
            yield process, ours
        finally:
            process.kill()
            process.join(LIMIT)


def receive(pipe):
    assert pipe.poll(LIMIT), "The child process hangs."
    try:
        return pipe.recv()
    except EOFError:
        raise AssertionError("The child process failed; see its output.") from None


def join(address, processes, index):
    """Makes one JAX cluster of the processes that `together` started."""
    jax.distributed.initialize(
        address,
        processes,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


def together(function, *args, processes, devices):
    """Returns `function(pipe, address, processes, index, *args)` from each of the processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"devices": devices, "alone": processes == 1}
    with contextlib.ExitStack() as stack:
        pipes = [
            stack.enter_context(start(function, address, processes, i, *args, **options))[1]
            for i in range(processes)
        ]
        results, deadline = {}, time.monotonic() + LIMIT
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, "The child processes hang."
            results.update({pipe: receive(pipe) for pipe in ready})
        return [results[pipe] for pipe in pipes]
