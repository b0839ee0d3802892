"""What the tests share. They import from here, and never from each other.

This file imports no JAX, since conftest.py reads it before it sets JAX up.
"""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

os.environ["KERAS_BACKEND"] = "jax"
os.environ["KERAS_HOME"] = str(ROOT / "build/keras")  # Importing Keras writes its settings there.
