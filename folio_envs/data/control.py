"""What a recording shows of its actions: whether they are slow, velocities, or positions to move to."""

from collections.abc import Sequence

import numpy as np

from .episodes import Episodes
from .held_out import Span, rows_in

MOST_ROWS = 20_000  # that are looked at, evenly spaced
STRONG = 0.9  # a correlation


def correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The size of that between each column of x and each of y. It is 0 for a constant column."""

    def standardised(table: np.ndarray) -> np.ndarray:
        return (table - table.mean(0)) / np.where(np.ptp(table, axis=0) > 0, table.std(0), np.inf)

    return np.abs(standardised(x).T @ standardised(y)) / len(x)


class Control:
    """Measured on the episodes `spans`. Indices are into the observation's vector, as for `entry_indices`."""

    def __init__(self, episodes: Episodes, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.entries = episodes.vector_entries()
        self.actions = episodes.action.reshape(len(episodes.action), -1)

    def rows_before(self, steps: int) -> np.ndarray:
        """Those whose episode goes on for so many steps more."""
        rows = rows_in([(first, stop - steps) for first, stop in self.spans])
        return rows[:: 1 + len(rows) // MOST_ROWS]

    def transitions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Vectors, the actions taken at them, and the next vectors, if there are any."""
        rows = self.rows_before(1)
        if not (self.entries and len(rows)):
            return None

        def vectors(rows: np.ndarray) -> np.ndarray:
            return np.hstack([entry[rows].reshape(len(rows), -1) for entry in self.entries.values()], dtype=float)

        return vectors(rows), self.actions[rows].astype(float), vectors(rows + 1)

    def autocorrelation(self, steps: int) -> float:
        """Of an action with the one so many steps later, averaged over the dimensions that vary."""
        rows = self.rows_before(steps)
        if not len(rows):
            return 0.0
        now, later = (self.actions[at].astype(float) for at in (rows, rows + steps))
        variance = np.concatenate([now, later]).var(0)
        varies = variance > 0
        change = np.square(later - now).mean(0)
        return float(1 - np.mean(change[varies] / (2 * variance[varies]))) if varies.any() else 1.0

    def sets_velocities(self) -> bool:
        """Each dimension sets the rate of an observed number. If that is the rate of another, it is a force instead."""
        if not (transitions := self.transitions()):
            return False
        obs, actions, next_obs = transitions
        effects = correlations(actions, next_obs - obs)
        driven = obs[:, effects.argmax(1)]
        return bool((effects.max(1) > STRONG).all() and (correlations(driven, next_obs - obs) < STRONG).all())

    def position(self) -> tuple[str, ...]:
        """The entry, or else the indices, of a position that stays near the action and moves towards it. Or nothing."""
        if not (transitions := self.transitions()):
            return ()
        obs, actions, next_obs = transitions
        indices = []
        for action in actions.T:
            before, after = (np.square(x - action[:, None]).mean(0) for x in (obs, next_obs))
            nearest = int(before.argmin())
            is_near = before[nearest] < action.var() / 4
            if nearest in indices or not (is_near and after[nearest] < before[nearest]):
                return ()
            indices.append(nearest)

        start = 0
        for name, entry in self.entries.items():
            if name and indices == list(range(start, start + entry[0].size)):
                return (name,)
            start += entry[0].size
        return tuple(map(str, indices))

    def points(self) -> tuple[str, ...]:
        """The entries that are lists of points, each as long as an action."""
        lists = {name: entry for name, entry in self.entries.items() if name and entry.ndim == 3}
        return tuple(name for name, entry in lists.items() if entry.shape[2] == self.actions.shape[1])
