"""Reads and writes on a mesh."""
