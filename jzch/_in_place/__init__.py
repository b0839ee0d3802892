"""Finds the copies of tables in a compiled step."""
