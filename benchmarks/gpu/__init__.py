"""The GPU benchmark, which run.py in this folder starts."""
