"""Chooses a trial's checkpoint, and scores it without favouring an arm whose curve is noisy.

The best of ten validation scores is too high, and the more so the noisier the curve. So the rows
are dealt into two halves, and each half is scored with the checkpoint that the other half chose.
During training only a fixed sample is scored.
"""

import math
from dataclasses import replace

import numpy as np

from ffn_lab.data import splits
from ffn_lab.data.dataset import Dataset
from ffn_lab.store.run import Metric

_SAMPLE_EXAMPLES, _SAMPLE_TOKENS = 1000, 8000
# On a sample, an earlier checkpoint must be this many standard errors better than the last.
_CLEARLY = 2.0

Merits = dict[str, list[float]]  # For some steps, how well each row of the sample did.


class Selection:
    def __init__(self, data: Dataset, metric: Metric) -> None:
        self._metric, validation = metric, data.validation
        count = (
            _SAMPLE_TOKENS // validation.labels[0].size if data.spec.tokens else _SAMPLE_EXAMPLES
        )
        places = splits.sample(replace(validation, index=np.arange(len(validation))), max(8, count))
        self.sample = validation.subset(places.index)
        self.is_odd = data.parts(validation) % 2 == 1
        in_sample = self.is_odd[places.index]
        self._views = (np.ones_like(in_sample), ~in_sample, in_sample)

    def noted(self, merits: Merits, step: int, rows: np.ndarray) -> Merits:
        """With this step's rows, and without the earlier steps that lead in no view."""
        gains = rows[1] if self._metric is Metric.ACCURACY else -rows[0]
        merits = merits | {str(step): gains.tolist()}
        kept = {str(step), *(self._leader(merits, view) for view in self._views)}
        return {key: value for key, value in merits.items() if key in kept}

    def choices(self, merits: Merits) -> list[int]:
        """The step that the whole sample chooses, the even half's, and the odd half's."""
        last, chosen = max(merits, key=int), []
        for view in self._views:
            leader = self._leader(merits, view)
            gains = np.subtract(merits[leader], merits[last])[view]
            is_clear = len(gains) > 1 and (
                gains.mean() > _CLEARLY * gains.std(ddof=1) / math.sqrt(len(gains))
            )
            chosen.append(int(leader if is_clear else last))
        return chosen

    @staticmethod
    def _leader(merits: Merits, view: np.ndarray) -> str:
        return max(merits, key=lambda step: (np.array(merits[step])[view].sum(), int(step)))
