"""Writes the settings of tables and of their optimizers as JSON, for Keras' saved models."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jzch._exporting import from_plain, to_plain
from jzch._storage._config import TableConfig
from jzch.keras._stack import Stack
from jzch.optim._recipe import CONSTRUCTORS, recipe_of

_POLICIES = ("init", "eviction", "admission")


def current(config: TableConfig, stack: Stack, name: str) -> TableConfig:
    """Returns the config of the table `name` as it is now, after any resize or replacement."""
    spec = stack.live
    table = spec.tables[spec.names.index(name)]
    return dataclasses.replace(
        config,
        capacity=table.capacity,
        dtype=stack.dtype,
        init=table.init,
        eviction=spec.eviction,
        admission=spec.admission,
        memory=spec.memory,
    )


def of_table(config: TableConfig) -> dict[str, Any]:
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    fields |= {name: to_plain(fields[name]) for name in _POLICIES}
    if isinstance(config.placement, range):
        fields["placement"] = [config.placement.start, config.placement.stop]
    return fields | {"dtype": jnp.dtype(config.dtype).name}


def to_table(fields: Mapping[str, Any]) -> TableConfig:
    fields = {**fields, **{name: from_plain(fields[name]) for name in _POLICIES}}
    if not isinstance(fields["placement"], str):
        fields["placement"] = range(*fields["placement"])
    return TableConfig(**fields)


def of_optimizer(given: Any) -> str | None:
    """Returns a `table_optimizer` as text, or None if it holds code, such as a schedule."""
    try:
        if isinstance(given, Mapping):
            return json.dumps({key: _call(each) for key, each in given.items()}, default=_number)
        return json.dumps(_call(given), default=_number)
    except TypeError:
        return None


def to_optimizer(text: str | None) -> Any:
    @functools.cache  # The tables of a stack need the very same optimizer.
    def made(call: str) -> Any:
        name, arguments, takes_rate = json.loads(call)
        make = functools.partial(CONSTRUCTORS[name], **arguments)
        return make if takes_rate else make()

    if text is None:
        return None
    if isinstance(calls := json.loads(text), dict):
        return {key: made(json.dumps(call)) for key, call in calls.items()}
    return made(text)


def _call(given: Any) -> tuple[str, dict[str, Any], bool]:
    """Returns a constructor's name and arguments, and whether it still needs the learning rate."""
    if recipe := recipe_of(given):
        return *recipe, False
    arguments: dict[str, Any] = {}
    if isinstance(given, functools.partial) and not given.args:
        given, arguments = given.func, given.keywords
    for name, constructor in CONSTRUCTORS.items():
        if given is constructor:
            return name, arguments, True
    raise TypeError("It does not come straight from jzch.optim.")


def _number(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise TypeError("It is not a plain number.")
    return value.item()
