"""Running means of named figures."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from grpokit.records import Metrics


class Averages:
    """Weighted means of the values added since the last `take`, skipping NaN."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, name: str, value: float, weight: float = 1) -> None:
        if weight and not math.isnan(value):
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + float(value) * weight, weights + weight

    def update(self, metrics: Mapping[str, float], weight: float = 1) -> None:
        for name, value in metrics.items():
            self.add(name, value, weight)

    def take(self) -> Metrics:
        means = {name: total / weights for name, (total, weights) in self._sums.items()}
        self._sums = {}
        return means

    @staticmethod
    def merged(parts: Sequence["Averages"], *, extremes: bool = False) -> Metrics:
        """The means over several ranks. With `extremes`, a name that ends in min or max gets that instead."""
        metrics = {}
        for name in dict.fromkeys(name for part in parts for name in part._sums):
            totals, weights = np.array([part._sums[name] for part in parts if name in part._sums]).T
            if extremes and name.endswith("min"):
                metrics[name] = float(min(totals / weights))
            elif extremes and name.endswith("max"):
                metrics[name] = float(max(totals / weights))
            else:
                metrics[name] = float(totals.sum() / weights.sum())
        return metrics
