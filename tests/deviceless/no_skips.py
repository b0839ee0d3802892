"""A pytest plugin that fails a run in which a test skips."""

import pytest


def pytest_sessionfinish(session: pytest.Session) -> None:
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
