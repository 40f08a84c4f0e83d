"""How far steps stray from their predicted times, as a calibration saw it."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class Noise:
    """A pause that doubles a short step hardly shows in a long one, so each length has its own."""

    def __init__(
        self, ratios: Sequence[float] = (), longer: Sequence[tuple[float, Sequence[float]]] = ()
    ) -> None:
        """`longer` has the ratios of steps that last at least some seconds."""
        longer = sorted(longer)
        series = [ratios or [1.0], *(each for _, each in longer)]
        self._length = max(map(len, series))
        self._least_seconds = [seconds for seconds, _ in longer]
        self._ratios = np.stack([np.resize(each, self._length) for each in series])
        self._taken = np.zeros(len(series), np.intp)

    def take(self, seconds: float) -> float:
        band = bisect_right(self._least_seconds, seconds)
        self._taken[band] += 1
        return float(self._ratios[band, (self._taken[band] - 1) % self._length])

    def foresee(self, seconds: NDArray[np.float64]) -> NDArray[np.float64]:
        """What `take` would give for each of these steps, whose lengths must not fall."""
        bands = self._bands(seconds)
        earlier = np.arange(len(bands)) - np.searchsorted(bands, bands)
        return np.asarray(self._ratios[bands, (self._taken[bands] + earlier) % self._length])

    def skip(self, seconds: NDArray[np.float64]) -> None:
        self._taken += np.bincount(self._bands(seconds), minlength=len(self._taken))

    def _bands(self, seconds: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.searchsorted(self._least_seconds, seconds, side="right")
