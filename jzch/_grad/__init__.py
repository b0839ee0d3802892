"""Differentiation of a loss that reads tables."""
