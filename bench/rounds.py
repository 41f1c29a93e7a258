"""Timing in shuffled rounds, so that a drift of the clocks falls on all that is compared."""

import random
from collections.abc import Callable, Iterable
from typing import TypeVar

Key = TypeVar("Key")


def in_rounds(keys: Iterable[Key], rounds: int, time: Callable[[Key], float]) -> dict[Key, list[float]]:
    """Each key's time in each round."""
    samples: dict[Key, list[float]] = {key: [] for key in keys}
    for _ in range(rounds):
        for key in random.sample(list(samples), len(samples)):
            samples[key].append(time(key))
    return samples
