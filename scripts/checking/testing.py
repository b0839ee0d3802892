"""Runs tests in several processes, and judges what they recorded."""

import importlib.util
import json
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from checking.commands import Shell
from checking.device import Device
from checking.summary import StageError, Status

GROUPS = {"collected": "unfinished", "uncollected": "failed"}
MISSING_PACKAGE = re.compile(r"ModuleNotFoundError: No module named '(?!jzch)(\w+)")


def may_skip(reason: str, device: Device) -> bool:
    """The only skips that do not fail a stage."""
    # A test of sharding cannot run on fewer devices than it has shards.
    if needed := re.fullmatch(r"needs (\d+) (?:devices|GPUs)", reason):
        return int(needed[1]) > device.count
    # A rehearsal has no GPU, and never counts as a pass.
    return device.rehearsal and reason == "needs a GPU"


def run_tests(
    shell: Shell, device: Device, processes: int, selection: Sequence[object], **variables: str
) -> str:
    if not importlib.util.find_spec("pytest"):
        raise StageError(Status.NOT_RUN, "pytest is not installed")
    script, stop = Path(__file__).with_name("share.py"), None
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{i}.jsonl") for i in range(processes)]
        commands = [
            [sys.executable, script, path, i, processes, f"--basetemp={folder}/{i}", *selection]
            for i, path in enumerate(paths)
        ]
        try:
            statuses = shell.run_together(commands, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)
            # With 1 the records say what failed, and with 5 a share had no tests.
            if crashes := set(statuses) - {0, 1, 5}:
                stop = StageError(Status.FAILED, f"pytest exited with status {min(crashes)}")
        except StageError as error:
            stop, statuses = error, []
        texts = [path.read_text() for path in paths if path.exists()]
    # A killed process may leave half a line.
    records = [json.loads(line) for text in texts for line in text.split("\n")[:-1]]
    if 1 in statuses and not any(record[1] in ("failed", "uncollected") for record in records):
        stop = StageError(Status.FAILED, "pytest exited with status 1")
    return judge(records, device, stop)


def judge(records: Sequence[Sequence[str]], device: Device, stop: StageError | None) -> str:
    """Returns the counts if every test passed or may skip. `stop` is why the run ended early."""
    last = {test: (outcome, reason) for test, outcome, reason in records}
    groups: dict[str, list[str]] = defaultdict(list)
    for test, (outcome, reason) in last.items():
        if outcome == "skipped" and may_skip(reason, device):
            groups[f"left out ({reason})"].append(test)
        elif outcome == "uncollected" and (package := MISSING_PACKAGE.search(reason)):
            stop = stop or StageError(Status.NOT_RUN, f"{test} needs {package[1]}")
        else:
            groups[GROUPS.get(outcome, outcome)].append(test)
    counts = ", ".join(f"{len(tests)} {group}" for group, tests in groups.items()) or "no tests"
    if wrong := groups["failed"] + groups["skipped"]:
        raise StageError(Status.FAILED, f"{counts}; see {wrong[0]}")
    if stop:
        raise StageError(stop.status, f"{stop}; {counts}")
    if groups["unfinished"] or not groups["passed"]:
        raise StageError(Status.FAILED, counts)
    return counts
