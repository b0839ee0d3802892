"""Keeps old pickles loading. A pickle names the private module that each class was defined in.

Whatever moves after a release, and may be in a user's pickle, needs a line here.
"""

import sys
from types import ModuleType
from typing import Any

from jzch import optim
from jzch._base import _contract, _format
from jzch._grad import _autodiff, _replay
from jzch._inputs import _bags, _id_inputs, _ids
from jzch._ops import _collection, _edit, _inspect, _lookup, _prune, _resize, _sparse_grad
from jzch._storage import _config, _placement, _spec, _table
from jzch.optim import _count

_FORMER_HOMES: dict[str, list[Any]] = {
    "_autodiff": [_autodiff.value_and_grad],
    "_bags": [_bags.Bags, _bags.bags],
    "_batch": [_contract.Part],
    "_collection": [_collection.Collection],
    "_config": [_config.Feature, _config.TableConfig],
    "_edit": [_edit.insert, _edit.remove],
    "_ffi": [],
    "_ffi.kernels": [_contract.Batch],
    "_format": [_format.Policy],
    "_ids": [_ids.Ids, _id_inputs.ids],
    "_inspect": [_inspect.Stats, _inspect.TableFullWarning, _inspect.items, _inspect.stats],
    "_lookup": [_lookup.locate, _lookup.lookup, _lookup.lookup_grad],
    "_placement": [_placement.Devices],
    "_probes": [_replay.Saved],
    "_prune": [_prune.prune],
    "_resize": [_resize.resize],
    "_sparse_grad": [_sparse_grad.SparseGrad, _sparse_grad.accumulate],
    "_spec": [_spec.Member, _spec.Place, _spec.Spec],
    "_table": [_table.Table],
    "optim._rules": [
        optim.adagrad,
        optim.adagradw,
        optim.adam,
        optim.rowwise_adagrad,
        optim.rowwise_adam,
        optim.sgd,
    ],
    "optim._state": [_contract.TableState, _count.SparseState, _count.count],
}


def install() -> None:
    for name, members in _FORMER_HOMES.items():
        module = sys.modules[f"jzch.{name}"] = ModuleType(f"jzch.{name}")
        vars(module).update({member.__name__: member for member in members})
