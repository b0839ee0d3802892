"""The classes of the policies that `jzch.admit`, `jzch.evict` and `jzch.init` make."""

import dataclasses

from jzch._base._format import AdmissionKind, Distribution, Policy


@dataclasses.dataclass(frozen=True)
class Admission:
    """An admission policy. Make one with `after` or `with_probability`."""

    _kind: AdmissionKind
    _threshold: int
    _memory: float
    _text: str

    def __repr__(self) -> str:
        return self._text


@dataclasses.dataclass(frozen=True)
class Eviction:
    """An eviction policy. Make one with `adaptive`, `lru`, `lfu` or `ttl`."""

    _policy: Policy
    _period: int = 0

    @property
    def _half_life(self) -> int:
        """The half-life of the counts, or 0 if they do not decay."""
        return self._period if self._policy == Policy.LFU else 0

    def __repr__(self) -> str:
        return f"{self._policy.name.lower()}({self._period or ''})"


@dataclasses.dataclass(frozen=True, repr=False)
class Init:
    """A choice of initial vectors. Make one with `normal`, `uniform`, `zeros` or `learned`."""

    _kind: Distribution
    _offset: float
    _scale: float

    @property
    def _is_learned(self) -> bool:
        return self._kind == Distribution.LEARNED

    def __repr__(self) -> str:
        if self._is_learned:
            return f"learned({self._scale:g})"
        low, high = self._offset, self._offset + self._scale
        return ("zeros()", f"normal({self._scale:g})", f"uniform({low:g}, {high:g})")[self._kind]
