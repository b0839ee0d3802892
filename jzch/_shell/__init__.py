"""The commands of `python -m jzch`."""
