"""Turns timings into ratios, prints them, and keeps them in a file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

# "timings" has each contender's milliseconds, and "speeds" has jzch's speed against each peer.
Result = dict[str, Any]


def timing(seconds: Any) -> dict[str, Any]:
    low, median, high = np.percentile(seconds, [10, 50, 90]) * 1e3
    return {"ms": median, "low": low, "high": high}


def ratio(numerators: Any, denominators: Any) -> dict[str, Any]:
    """Return the median and range of the ratios of single turns, so that drift cancels."""
    each = np.divide(numerators, denominators)
    return {"ratio": np.median(each), "low": each.min(), "high": each.max(), "turns": len(each)}


def compare(
    replies: Mapping[str, list[Any]], peers: Mapping[str, float | None], by_mean: bool = False
) -> Result:
    """Summarise each contender's turns. The first is ours, and `peers` has the others' targets."""
    timings, typical = {}, {}
    for name, turns in replies.items():
        seconds = [turn["seconds"] for turn in turns]
        typical[name] = np.mean(seconds, axis=1) if by_mean else np.median(seconds, axis=1)
        timings[name] = timing(typical[name] if by_mean else seconds)
        timings[name]["cores"] = np.median([turn["cores"] for turn in turns])
    ours = typical[next(iter(replies))]
    speeds = {peer: ratio(typical[peer], ours) | {"target": peers[peer]} for peer in peers}
    return {"timings": timings, "speeds": speeds, "by_mean": by_mean}


def spread(figure: Mapping[str, Any]) -> str:
    return (
        f"(median of {figure['turns']} turns, from {figure['low']:.2f}x to {figure['high']:.2f}x)"
    )


def show(result: Result) -> None:
    heading = "mean ms" if result["by_mean"] else "median ms"
    print(f"  {'':20}{heading:>10}{'10% to 90%':>22}{'busy cores':>12}")
    for name, row in result["timings"].items():
        digits = 4 if row["ms"] < 1 else 2
        span = f"{row['low']:.{digits}f} to {row['high']:.{digits}f}"
        notes = [f"hit rate {row['hit_rate']:.1%}"] if "hit_rate" in row else []
        notes += [row["versions"]] if row.get("versions") else []
        figures = f"{row['ms']:10.{digits}f}{span:>22}{row['cores']:12.1f}"
        print(f"  {name:20}{figures}   {'; '.join(notes)}".rstrip())
    for peer, speed in result["speeds"].items():
        line = f"  jzch runs at {speed['ratio']:.2f}x the speed of {peer} {spread(speed)}"
        print(line + verdict(speed), flush=True)


def verdict(speed: Mapping[str, Any]) -> str:
    if speed["target"] is None:
        return ""
    return (
        f"; target {speed['target']:g}x: {'met' if speed['ratio'] >= speed['target'] else 'MISSED'}"
    )


def load(path: Path) -> dict[str, Result]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, name: str, result: Result) -> None:
    """Replace this name's result, and keep the others."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(load(path) | {name: result}, indent=1) + "\n")
    draft.replace(path)
