"""Read-only tables for servers, their files, and replicas that follow a trainer."""

from jzch import _pickling
from jzch._storage._frozen import FrozenTable
from jzch.serving._bucketed import Bucketed, bucketed
from jzch.serving._freeze import freeze
from jzch.serving._publisher import Published, Publisher
from jzch.serving._replica import Replica
from jzch.serving._saving import load, save

__all__ = [
    "Bucketed",
    "FrozenTable",
    "Published",
    "Publisher",
    "Replica",
    "bucketed",
    "freeze",
    "load",
    "save",
]

_pickling.publish(__name__)
