from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite("harness", "invariants")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared():
    """The reference data kept beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not path.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return path
