"""Runs one share of some tests, and records each result as it comes.

Usage: share.py RECORDS INDEX COUNT [pytest's arguments]

Under xdist every worker collects all the tests, so that each would compute the CPU's results for
all of test_backends.py. Here a process has only its own.
"""

import json
import sys
from pathlib import Path
from typing import Any

import pytest


class Share:
    def __init__(self, records: Path, index: int, count: int) -> None:
        self.records, self.index, self.count = records, index, count

    def record(self, test: str, outcome: str, reason: str = "") -> None:
        with self.records.open("a") as file:
            file.write(json.dumps([test, outcome, reason]) + "\n")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = items[self.index :: self.count]
        for item in items:
            self.record(item.nodeid, "collected")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and self.index == 0:
            self.tell(report, "uncollected" if report.failed else "skipped")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.tell(report, report.outcome)

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        """No dots, since the shares have one log."""
        return (report.outcome, "", "") if report.when == "call" else None

    def tell(self, report: Any, outcome: str) -> None:
        """pytest would show a failure only at the end, which may never come."""
        detail = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        self.record(report.nodeid, outcome, detail.removeprefix("Skipped: "))
        seconds = getattr(report, "duration", 0)
        output = report.capstdout + report.capstderr if report.failed else ""
        text = f"{outcome.upper()} {seconds:.1f} s {report.nodeid}\n{detail}\n{output}"
        sys.stdout.write(text.rstrip() + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    share = Share(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    flags = ["-qq", "--tb=short", "--no-summary", "-o", "console_output_style=classic"]
    flags += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
    sys.exit(pytest.main([*flags, *sys.argv[4:]], [share]))
