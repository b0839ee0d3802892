"""Runs a stage's commands into its log, and ends them when its time is up."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from checking.summary import StageError, Status

RUNNING: set[int] = set()  # The process groups that the stages have started.


@dataclass(frozen=True)
class Shell:
    folder: Path
    environment: dict[str, str]
    log: Path
    deadline: float  # Of time.monotonic.

    def check(self, *words: object, **variables: str) -> None:
        if status := self.run(*words, **variables):
            name = Path(str(words[0])).name
            raise StageError(Status.FAILED, f"{name} exited with status {status}")

    def run(self, *words: object, **variables: str) -> int:
        return self.run_together([words], **variables)[0]

    def run_together(self, commands: Sequence[Sequence[object]], **variables: str) -> list[int]:
        """Returns their exit statuses. No child of theirs outlives the call."""
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for words in commands:
                processes.append(self._start([*map(str, words)], variables))
                RUNNING.add(processes[-1].pid)
            return [process.wait(self.deadline - time.monotonic()) for process in processes]
        except subprocess.TimeoutExpired:
            raise StageError(Status.UNFINISHED, "ran out of time") from None
        finally:
            for process in processes:
                end_group(process.pid)
                process.wait()

    def _start(self, command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        with self.log.open("a") as log:
            print("$", *command, file=log, flush=True)
            try:
                return subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=self.environment | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,
                )
            except FileNotFoundError:
                raise StageError(Status.NOT_RUN, f"{command[0]} is not on PATH") from None


def end_group(group: int) -> None:
    RUNNING.discard(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
