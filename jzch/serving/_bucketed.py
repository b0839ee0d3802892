"""Serves requests of any size with a few compiled programs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _trees
from jzch._base import _checks
from jzch._base._format import MAX_BATCH
from jzch._base._memory import on_host
from jzch.serving._request import Entries, Request, Rows, is_jagged

_NO_ROWS: Rows = np.arange(0)


def bucketed(
    function: Callable[[Any, Any], Any],
    sizes: Iterable[int] = (8, 64, 512),
    *,
    entries: int | Mapping[str, int] = 32,
    check: bool = True,
) -> "Bucketed":
    """Compiles `function` for a few sizes of request, and pads each request to one of them.

    A request takes the smallest size that holds both its examples and the entries of each of its
    jagged features. A request that no size holds goes in pieces. There is one program for each
    size, however many features there are.

    Args:
        function: A function of `(params, batch)` that `jax.jit` can compile. Each array of its
            result has the examples on its first axis, and an example's result must not depend on
            the other examples. Any change that it makes to an NNX model is discarded.
        sizes: The numbers of examples to compile for.
        entries: The room in a jagged feature for each example, on average. A size of 64 holds
            `64 * entries` entries, which its bags may share in any way. Give one number, or a dict
            with a number for each jagged feature, by its name in a `jzch.batch` or its own key in
            the pytree.
        check: Whether to test that the examples do not affect each other, by running a few examples
            of the first request, and of each `warm`, both alone and together. Pass False for a
            function that draws random numbers, since it fails that test.

    Returns:
        A `Bucketed`, which is called as `function` is.

    Examples:
        >>> table = jzch.insert(jzch.Table.create(100, 2), jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> params = jzch.serving.freeze(table, "float32")
        >>> serve = jzch.serving.bucketed(lambda t, ids: jzch.lookup(t, ids).sum(1), sizes=[4])
        >>> serve.warm(params, jzch.ids([7, 8]))
        >>> print(serve(params, jzch.ids([8, 7, 7, 8, 8])))
        [7. 3. 3. 7. 7.]
    """
    return Bucketed(function, sizes, entries, check)


class Bucketed:
    """A function for requests of any size, made by `bucketed`. Threads may share it.

    Args:
        function, sizes, entries, check: As in `bucketed`.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        sizes: Iterable[int],
        entries: int | Mapping[str, int],
        check: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(f"bucketed needs a function of (params, batch), but got {function!r}.")
        if not isinstance(sizes, Iterable):
            raise TypeError(f"sizes must be a sequence such as (8, 64, 512), but is {sizes!r}.")
        self._sizes = sorted({_checks.integer("Each of sizes", n, 1, MAX_BATCH) for n in sizes})
        if not self._sizes:
            raise ValueError("sizes must have at least one size.")
        most = MAX_BATCH // self._sizes[-1]
        self._entries: Entries = (
            {name: _checks.integer("entries", n, 1, most) for name, n in entries.items()}
            if isinstance(entries, Mapping)
            else _checks.integer("entries", entries, 1, most)
        )
        self._function, self._check = function, _checks.flag("check", check)
        self._programs: dict[Any, _Programs] = {}

    def __call__(self, params: Any, batch: Any) -> Any:
        """Returns the function's result for the request, as NumPy arrays.

        Args:
            params: An NNX or Equinox model, or any other pytree, such as `replica.params`.
            batch: A pytree of `Ids`, `Bags`, `jzch.batch` and arrays, each with the examples on its
                first axis. There may be no examples. A scalar or a single id is passed as it is.

        Raises:
            ValueError: One bag has more entries than the largest size holds, an array of the result
                does not have a row for each example, or the examples affect each other.
        """
        request = Request(batch, self._entries)
        pieces = list(request.pieces(self._sizes))
        programs, leaves = self._prepared(params, request)
        results = [programs.run(leaves, request, rows, size) for rows, size in pieces]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)

    def warm(self, params: Any, example: Any) -> None:
        """Compiles and runs every size, so that no later request compiles anything.

        That holds while `params` keeps its structure, shapes and placement, and requests differ
        from `example` only in their values and in their numbers of examples and entries.

        Args:
            params: The parameters that will be served.
            example: A request of any size. A few real examples make the best test for `check`.
        """
        request = Request(example, self._entries)
        programs, leaves = self._prepared(params, request, warming=True)
        for size in self._sizes:
            programs.run(leaves, request, _NO_ROWS, size)

    def _prepared(
        self, params: Any, request: Request, warming: bool = False
    ) -> tuple["_Programs", list[Any]]:
        # An NNX model is flattened as a pytree, which costs less than a traversal of its graph.
        # The leaves are not kept for the next call, because the caller may change the model.
        leaves, skeleton = _trees.parted(params)
        if (programs := self._programs.get(key := (skeleton, request.structure))) is None:
            programs = _Programs(self._function, skeleton)
            programs.check_shapes(leaves, request, self._sizes[0])
            programs = self._programs.setdefault(key, programs)
        if self._check:
            programs.check_independence(leaves, request, self._sizes, warming)
        return programs, leaves


class _Programs:
    """The function's programs for one structure of parameters and of requests."""

    def __init__(self, function: Callable[..., Any], skeleton: _trees.Skeleton) -> None:
        def serve(size: int, leaves: list[Any], piece: Any) -> Any:
            result = function(skeleton.filled(leaves), piece)
            _check_first_axes(result, size)
            return result

        self._jitted = jax.jit(serve, static_argnums=0)
        self._mixed: list[str] | None = None  # The results that mix examples, once that is tested.

    def run(self, leaves: list[Any], request: Request, rows: Rows, size: int) -> Any:
        result = on_host(self._jitted(size, leaves, request.piece(rows, size)))
        return jax.tree.map(lambda array: array[: len(rows)], result)

    def check_shapes(self, leaves: list[Any], request: Request, size: int) -> None:
        """Traces a second size, since an axis of the result may equal one size by chance."""
        small = self._jitted.eval_shape(size, leaves, request.piece(_NO_ROWS, size))
        large = self._jitted.eval_shape(2 * size, leaves, request.piece(_NO_ROWS, 2 * size, 1))
        for (name, a), b in zip(_named(small), jax.tree.leaves(large), strict=True):
            if a.shape[1:] != b.shape[1:]:
                raise ValueError(
                    f"{name} has the shape {a.shape} for {size} examples and {b.shape} for "
                    f"{2 * size}, so padding would change it. Only the first axis may depend on "
                    "the size of a request. Combine examples after the bucketed call."
                )

    def check_independence(
        self, leaves: list[Any], request: Request, sizes: Sequence[int], warming: bool
    ) -> None:
        """Tests the first request, and each `warm`, whose parameters may show what others hid."""
        if (self._mixed is None or warming) and request.examples:
            self._mixed = self._find_mixed(leaves, request, sizes, warming)
        if self._mixed:
            raise ValueError(
                f"An example's row of {self._mixed[0]} depends on the other examples, on their "
                "number or on its position, so padding and pieces would change it. Put the model "
                "in eval mode, and move any softmax, sort or mean over the examples after the "
                "bucketed call. If the function is meant to draw random numbers, give `bucketed` "
                "check=False."
            )

    def _find_mixed(
        self, leaves: list[Any], request: Request, sizes: Sequence[int], warming: bool
    ) -> list[str] | None:
        """Names the results in which an example differs between running alone and with others.

        Returns None if no size holds the request's first example.
        """
        repeated = np.arange(sizes[-1]) % request.examples
        size = next((each for each in sizes if len(request.fitting(repeated, each)) > 1), sizes[-1])
        if not len(rows := request.fitting(repeated, size)):
            return None
        together = self.run(leaves, request, rows, size)
        # Another size also shows a result that depends on the number of examples. Only `warm` may
        # compile a size that is not served.
        other = next((each for each in sizes if each > size), 2 * size if warming else size)
        ends = [self.run(leaves, request, row, other) for row in (rows[:1], rows[-1:])]
        alone = jax.tree.leaves(jax.tree.map(lambda *parts: np.concatenate(parts), *ends))
        pairs = zip(_named(together), alone, strict=True)
        return [name for (name, a), b in pairs if not _agree(a[[0, -1]], b)]


def _check_first_axes(result: Any, size: int) -> None:
    for name, leaf in _named(result):
        if is_jagged(leaf):
            raise TypeError(f"{name} has bags, which cannot be cut. Return arrays and Ids.")
        if jnp.shape(leaf)[:1] != (size,):
            raise ValueError(
                f"{name} has the shape {jnp.shape(leaf)} for {size} examples, so its padding "
                "cannot be cut off. Return a row for each example, and take any sum or mean over "
                "the examples after the bucketed call. A lookup with pooled=False has a row for "
                "each entry, so combine those by their segment_ids inside the function."
            )


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays are equal, apart from rounding that may depend on a row's position."""
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.array_equal(a, b)
    tolerance = float(jnp.finfo(a.dtype).eps) ** 0.5
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    scale = np.abs(a[np.isfinite(a)]).max(initial=tolerance)
    return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)


def _named(result: Any) -> list[tuple[str, Any]]:
    found = jax.tree.leaves_with_path(result, is_leaf=is_jagged)
    return [(f"result{jax.tree_util.keystr(path)}", leaf) for path, leaf in found]
