"""Reads an optimizer state's `links` on the host, to tell which table the state belongs to."""

from typing import Any

from jzch._base import _rules
from jzch._base._format import Head, Link


def is_shared(links: Any) -> bool:
    """Whether the state's optimizer may take turns with others."""
    return isinstance(_rules.find(int(links[0, Link.RULE])), _rules.Shared)


def is_blank(links: Any) -> bool:
    """Whether the state keeps nothing for a row, and has never written, as that of `frozen`.

    Such a state can stand beside that of the optimizer which trains the table, at any step.
    """
    return not links[:, [Link.RULE, Link.STEP]].any()


def wrong_versions(links: Any, heads: Any) -> Any:
    """Whether each segment's state is of an update that does not go with the table's."""
    ours, theirs = links[:, Link.VERSION], heads[:, Head.VERSION]
    return ours > theirs if is_shared(links) else ours != theirs


def is_linked(links: Any, heads: Any) -> bool:
    if len(links) != len(heads) or (links[:, Link.LINEAGE] != heads[:, Head.LINEAGE]).any():
        return False
    return not wrong_versions(links, heads).any()


def cannot_share(caller: str) -> ValueError:
    return ValueError(
        f"{caller}: a tiered table cannot have optimizers with shared=True, because its store "
        "keeps one optimizer's state for each id. Train the table with one optimizer, and leave it "
        "out of the others."
    )
