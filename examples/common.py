"""Helpers that the training examples share."""

import sys
from collections.abc import Callable

import numpy as np
import pandas as pd


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """Return the chance that a positive example scores above a negative one. A tie counts half."""
    ranks = pd.Series(scores).rank().to_numpy()
    return float((ranks[positive].mean() - (positive.sum() + 1) / 2) / (~positive).sum())


def run(main: Callable[[], None], bad_input: type[Exception], resumes: bool = True) -> None:
    """Call `main`. Bad input or an interrupt ends it with a message, and no traceback."""
    try:
        main()
    except (bad_input, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted." + " Run the same command to resume." * resumes, file=sys.stderr)
        sys.exit(130)
