"""The one way to find tables, and their optimizer state, in a tree."""

from jzch._trees._nodes import *  # noqa: F403
