"""The outcome of each stage, and the verdict on them all."""

import json
import threading
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_RUN = "not run"
    UNFINISHED = "unfinished"


class Outcome(NamedTuple):
    status: Status
    note: str
    seconds: float = 0


class StageError(Exception):
    """Why a stage did not pass. Only FAILED says that something is wrong with jzch."""

    def __init__(self, status: Status, note: str) -> None:
        super().__init__(note)
        self.status = status


class Summary:
    """Rewrites its file at every change, so that the file is true whenever the check is killed."""

    def __init__(self, path: Path, stages: Iterable[str], chosen: Iterable[str]) -> None:
        self.path, self.device, self.rehearsal = path, "no device found", False
        self.outcomes = dict.fromkeys(stages, Outcome(Status.NOT_RUN, "not chosen"))
        self._lock = threading.Lock()
        self.record(chosen, Outcome(Status.NOT_RUN, "not reached"))

    def record(self, names: Iterable[str], outcome: Outcome) -> None:
        with self._lock:
            self.outcomes |= dict.fromkeys(names, outcome)
            write_whole(self.path, self.text())

    def verdict(self) -> tuple[int, str]:
        """The exit status, and the summary's last line."""
        pairs = self.outcomes.items()
        if failed := [name for name, each in pairs if each.status == Status.FAILED]:
            return 1, f"FAILED: {', '.join(failed)}."
        if self.rehearsal:
            return 3, "INCOMPLETE: a rehearsal shows nothing about a GPU."
        if left := [name for name, each in pairs if each.status != Status.PASSED]:
            return 3, f"INCOMPLETE: no result from {', '.join(left)}."
        return 0, "PASSED: every stage."

    def text(self) -> str:
        lines = [
            f"  {name:<10} {each.status:<10} {each.seconds:4.0f} s  {each.note}"
            for name, each in self.outcomes.items()
        ]
        return "\n".join([f"gpu-check: {self.device}", *lines, self.verdict()[1], ""])


class History:
    """The stages whose last run passed, for as long as `subject` stays the same."""

    def __init__(self, path: Path, subject: str) -> None:
        self.path, self.subject, self._lock = path, subject, threading.Lock()
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.passed: dict[str, Outcome] = {
            name: Outcome(Status(status), note, seconds)
            for name, (status, note, seconds) in saved.get(subject, {}).items()
        }

    def record(self, name: str, outcome: Outcome) -> None:
        with self._lock:
            self.passed.pop(name, None)
            if outcome.status == Status.PASSED:
                self.passed[name] = outcome
            write_whole(self.path, json.dumps({self.subject: self.passed}))


def write_whole(path: Path, text: str) -> None:
    """A kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)
