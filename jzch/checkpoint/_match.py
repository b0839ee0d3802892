"""Finds the leaves of the caller's tree among the saved ones."""

from collections.abc import Collection
from typing import NamedTuple

from jzch._trees import Path, bare


class Fit(NamedTuple):
    """A way to place the wanted paths under `root`. `found` maps each match to its saved path."""

    root: Path
    found: dict[Path, Path]


class Finder:
    """Matches wanted paths to any one subtree of the saved paths, with or without Flax's boxes."""

    def __init__(self, saved: Collection[Path]) -> None:
        self._saved = saved
        self._unboxed: dict[Path, list[Path]] = {}
        for path in saved:
            self._unboxed.setdefault(bare(path), []).append(path)

    def under(self, root: Path, paths: Collection[Path]) -> dict[Path, Path]:
        """Maps `paths` to the saved paths below `root`, and uses each saved path at most once."""
        found = {path: root + path for path in paths if root + path in self._saved}
        taken = set(found.values())
        for path in paths:
            alike = self._unboxed.get(bare(root + path), [])
            if path not in found and len(alike) == 1 and alike[0] not in taken:
                found[path] = alike[0]
                taken.add(alike[0])
        return found

    def best(self, wanted: Collection[Path]) -> list[Fit]:
        """Returns the fits that match the most paths. A fit at the root wins a tie."""
        from_root = self.under((), wanted)
        # A first key of "value" is more likely the user's own than a box around the whole tree.
        at_root = all(a[0] == b[0] for a, b in from_root.items())
        if len(from_root) == len(wanted) and at_root:
            return [Fit((), from_root)]
        ends = {bare(path)[-1:] for path in wanted}
        depths = {len(bare(path)) for path in wanted}
        roots = {p[: len(p) - n] for p in self._unboxed if p[-1:] in ends for n in depths}
        options = {(): from_root, **{root: self.under(root, wanted) for root in sorted(roots)}}
        most = max(map(len, options.values()))
        fits = [Fit(root, found) for root, found in options.items() if len(found) == most]
        return fits[:1] if len(from_root) == most and at_root else fits
