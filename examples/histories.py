"""Turn a log of events into a next-item task: the split by time, the metrics and a baseline."""

import numpy as np
import pandas as pd
from ratings import RatingsError

K = 20
FEWEST = 100  # The minimum number of events on each side of the split.


class Histories:
    """Each user's events in time order. An event is identified by its position in these arrays.

    The last tenth of the events by time is held out. With `validate`, that tenth is dropped, and
    the tenth before it is held out. Events at the same time always fall on the same side.

    Attributes:
        vocabulary: The distinct items, oldest first. The first `known` of them occur in training.
        items: Each event's item, as its number in the vocabulary.
        train, held_out: The events before the time `cut`, and the others.
        counts: How many training events each known item has.
        lengths: The length of each event's history.
        repeats: How many events were dropped because their user had had the item before.
    """

    def __init__(self, log: pd.DataFrame, validate: bool = False) -> None:
        # A repeat could never be recommended, since what a user has seen is left out.
        self.repeats = int(log.duplicated(["user", "item"]).sum())
        log = log.sort_values("time", kind="stable").drop_duplicates(["user", "item"])
        self.cut, end = log.time.iloc[[len(log) * (8 if validate else 9) // 10, len(log) * 9 // 10]]
        if validate:
            log = log[log.time < end]
        numbers, self.vocabulary = pd.factorize(log.item)
        log = log.assign(user=pd.factorize(log.user)[0], item=numbers)
        log = log.sort_values("user", kind="stable", ignore_index=True)

        self.items = log.item.to_numpy()
        self.train = np.flatnonzero(log.time < self.cut)
        self.held_out = np.flatnonzero(log.time >= self.cut)
        self.counts = np.bincount(self.items[self.train])
        self.known = len(self.counts)
        if min(len(self.train), len(self.held_out)) < FEWEST or self.known <= K:
            raise RatingsError(
                f"Too little data: {len(self.train):,} events of {self.known:,} items come before "
                f"{self.cut:%Y-%m-%d %H:%M:%S}, and {len(self.held_out):,} are held out, not "
                f"counting a user's repeats of an item. Each part needs {FEWEST} events, and "
                f"training needs more than {K} items. Use more data, or finer times."
            )
        # Events at the same time are not in each other's history, because their order is unknown.
        position = log.index.to_series()
        self._start = position.groupby(log.user).transform("min").to_numpy()
        self._stop = position.groupby([log.user, log.time]).transform("min").to_numpy()
        self.lengths = self._stop - self._start

    def before(self, events: np.ndarray) -> list[slice]:
        """Return each event's history, oldest first, as a slice of the events."""
        return list(map(slice, self._start[events].tolist(), self._stop[events].tolist()))


def metrics(hits: np.ndarray) -> tuple[float, float]:
    """Return recall and NDCG. `hits[i, j]` says whether event i's item was ranked in place j."""
    gains = 1 / np.log2(2 + np.arange(hits.shape[1]))
    return float(hits.any(axis=1).mean()), float((hits @ gains).mean())


def most_popular(data: Histories) -> np.ndarray:
    """Return the hits of a baseline that recommends the most popular items a user has not seen."""
    ranking = np.argsort(-data.counts, kind="stable")[: K + data.lengths.max()]
    hits = np.zeros((len(data.held_out), K), bool)
    for row, history in enumerate(data.before(data.held_out)):
        best = ranking[~np.isin(ranking, data.items[history])][:K]
        hits[row, : len(best)] = best == data.items[data.held_out[row]]
    return hits
