"""Every transformation of optax and optax.contrib, made with plain settings."""

import functools
import inspect

import optax

_SCHEDULE = optax.constant_schedule(0.5)
_ARGUMENTS = {
    "learning_rate": 0.1,
    "step_size": 0.5,
    "step_size_fn": _SCHEDULE,
    "decay": 0.5,
    "max_delta": 0.1,
    "max_norm": 0.1,
    "threshold": 0.1,
    "clipping": 0.01,
    "eta": 0.1,
    "gamma": 0.5,
    "l2_norm_clip": 0.1,
    "noise_multiplier": 0.1,
    "max_backtracking_steps": 2,
    "max_linesearch_steps": 2,
}
_OPTIONS = {"learning_rate": 0.1, "weight_decay": 0.1, "key": 0}


def _transformations():
    """Finds the transformations, except those that wrap another or need a function."""
    for module in (optax, optax.contrib):
        for name, make in vars(module).items():
            if name.startswith("_") or not inspect.isfunction(make):
                continue
            signature = inspect.signature(make)
            needed = {k for k, p in signature.parameters.items() if p.default is p.empty}
            made = "GradientTransformation" in str(signature.return_annotation)
            if (made or name.startswith("scale_by")) and needed <= set(_ARGUMENTS):
                given = {k: _ARGUMENTS[k] for k in needed}
                given |= {k: v for k, v in _OPTIONS.items() if k in signature.parameters}
                yield name, functools.partial(make, **given)


STOCK = dict(_transformations())
