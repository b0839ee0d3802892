"""What the tests share. They import from here, and never from each other.

This file imports no JAX, since conftest.py reads it before it sets JAX up.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
