"""Finds the leaves of the caller's tree among the saved ones."""

from collections.abc import Collection

from jzch._trees import Path, bare


def match(
    wanted: Collection[Path], optional: Collection[Path], saved: Collection[Path], known: str
) -> dict[Path, Path]:
    """The saved path of each wanted one, and of those optional ones that are there.

    They may be any one subtree, boxed by Flax or not.
    """
    unboxed: dict[Path, list[Path]] = {}
    for path in saved:
        unboxed.setdefault(bare(path), []).append(path)

    def under(root: Path, paths: Collection[Path] = wanted) -> dict[Path, Path]:
        found = {}
        for path in paths:
            if root + path in saved:
                found[path] = root + path
            elif len(alike := unboxed.get(bare(root + path), [])) == 1:
                found[path] = alike[0]
        return found

    whole = under(())
    # A first key of "value" is more likely the user's own than a box around the whole tree.
    if len(whole) == len(wanted) and all(a[0] == b[0] for a, b in whole.items()):
        return whole | under((), optional)
    ends = {bare(path)[-1:] for path in wanted}
    depths = {len(bare(path)) for path in wanted}
    roots = {path[: len(path) - n] for path in unboxed if path[-1:] in ends for n in depths}
    options = {(): whole, **{root: under(root) for root in sorted(roots)}}
    complete = [root for root, found in options.items() if len(found) == len(wanted)]
    if len(complete) == 1:
        return options[complete[0]] | under(complete[0], optional)
    if complete:
        raise ValueError(
            f"`like` fits several parts of the checkpoint: {['.'.join(r) for r in complete]}. Nest "
            "it in dicts with the keys of the one that you mean."
        )
    nearest = max(options.values(), key=len)
    missing = [".".join(bare(path)) for path in wanted if path not in nearest]
    more = f" and {len(missing) - 8} more" * (len(missing) > 8)
    raise ValueError(
        f"The checkpoint lacks {missing[:8]}{more}. `like` must be the saved tree or a part of it, "
        f"and a collection must stack tables of the same names. {known}"
    )
