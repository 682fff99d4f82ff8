"""The fixed examples that probes look at."""

from dataclasses import dataclass

import numpy as np

from ffn_lab.config import Config
from ffn_lab.data import splits
from ffn_lab.data.rows import Split
from ffn_lab.models import whole
from ffn_lab.models.cost import Cost
from ffn_lab.probes.analysis import Sample
from ffn_lab.records.spec import DataSpec

_VALUES_A_PROBE = 2**26  # An uncompiled pass keeps every activation, on one device.


@dataclass(frozen=True)
class Sampler:
    config: Config
    spec: DataSpec
    cost: Cost

    @property
    def batch_size(self) -> int:
        return max(2, _VALUES_A_PROBE // self.cost.activations)

    def take(self, split: Split, count: int) -> Sample:
        """A fixed sample of a split, as the core takes it, in batches that fit."""
        subset = splits.sample_of_labels(split, count)
        x = whole.preprocessor(self.config, self.spec)(subset.take(np.arange(len(subset)))).numpy()
        return Sample(x, subset.labels, self.batch_size)

    def probe_batch(self, split: Split) -> Sample:
        return self.take(split, min(self.config.probes.examples, self.batch_size))
