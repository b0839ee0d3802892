"""A module for each system that is raced. This file imports none, as their environments differ."""
