"""A table's settings and arrays, and what an optimizer keeps for each of its rows."""
