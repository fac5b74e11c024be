"""Which episodes of a recording are trained on, and how a checkpoint knows them again."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._common import require
from .episodes import Episodes
from .tasks import Args

Span = tuple[int, int]  # an episode's first row, and the one after its last


class Split(NamedTuple):
    training: list[Span]
    validation: list[Span]  # these choose best.pt where no environment does
    held_out: list[Span]  # these are reported


def split_episodes(episodes: Episodes, args: Args) -> Split:
    """The same for every seed. Under --evaluate, `open_demonstrations` has left only episodes that are held out."""
    spans = episodes.shuffled_spans()
    if args.evaluate:
        return Split([], [], sorted(spans))

    count = args.num_demos or len(spans)
    require(count <= len(spans), f"--num-demos is {count}, but {episodes.name} has {len(spans)} episodes.")
    if args.env:
        return Split(spans[:count], [], sorted(spans[count:]))

    if not args.num_demos:  # a tenth is left, and at least one episode for each purpose
        count = max(1, min(len(spans) * 9 // 10, len(spans) - 2))
    middle = (count + len(spans)) // 2
    return Split(spans[:count], spans[count:middle], sorted(spans[middle:]))


def rows_in(spans: Sequence[Span]) -> np.ndarray:
    return np.concatenate([np.arange(*span) for span in spans])


def fingerprints(episodes: Episodes, spans: Sequence[Span]) -> list[str]:
    """Of each episode's actions and vectors. Images are left out, since their decoding may differ between machines."""
    arrays = [episodes.action, *episodes.vector_entries().values()]
    contents = (b"".join(array[first:stop].tobytes() for array in arrays) for first, stop in spans)
    return [hashlib.sha256(content).hexdigest()[:16] for content in contents]


def unseen(episodes: Episodes, seen: Sequence[str]) -> Episodes | None:
    """Without the episodes that have these fingerprints, wherever they now lie. None if that leaves none."""
    spans = episodes.shuffled_spans()
    unmatched = Counter(seen)
    kept = []
    for span, fingerprint in zip(spans, fingerprints(episodes, spans), strict=True):
        if unmatched[fingerprint]:
            unmatched[fingerprint] -= 1
        else:
            kept.append(span)
    return episodes.select(rows_in(sorted(kept))) if kept else None
