"""Each step's examples and random numbers, as a function of the seed and the step alone."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ffn_lab.config import Config
from ffn_lab.data.images.augment import DRAWS, Augmentation
from ffn_lab.data.rows import Split
from ffn_lab.training import optimizers
from ffn_lab.training.cluster import Cluster

_ORDER, _AUGMENT, _DROPOUT = range(3)  # Independent streams of one seed.
_LEAST_TO_HALVE = 128
# On text, of the stream in a batch. A wider model would hold a second gradient, for no gain.
_LEAST_VALUES_TO_HALVE, _WIDEST_TO_HALVE = 2**16, 256
_MOST_TO_SHUFFLE = 2**22  # Windows of a text.
_Item = TypeVar("_Item")


class Batch(NamedTuple):
    """Arrays whose axes start (replica, step, micro-batch, row). `seeds` has no rows.

    In a group, an axis of trials comes before the rows.
    """

    inputs: Any
    labels: Any
    weights: Any  # 1 for an example, 0 for padding.
    draws: Any
    seeds: Any

    def part(self, index: Any) -> "Batch":
        """Along the first axis."""
        return Batch(*(array[index] for array in self))


@dataclass(frozen=True)
class Layout:
    """How `examples` rows are dealt to replicas and micro-batches, padded to equal shares."""

    examples: int
    cluster: Cluster
    micro_batches: int = 1
    multiple: int = 1

    @property
    def rows(self) -> int:
        shares = self.cluster.replicas * self.micro_batches
        return self.multiple * math.ceil(self.examples / (shares * self.multiple))

    def deal(self, values: np.ndarray) -> np.ndarray:
        """(step, example, ...) → (this worker's replica, step, micro-batch, row, ...).

        Padding repeats real examples, so that a layer with batch statistics sees ordinary data.
        """
        return values[:, self._places() % values.shape[1]].swapaxes(0, 1)

    def weights(self, steps: int, examples: int) -> np.ndarray:
        real = (self._places() < examples).astype(np.float32)
        return np.repeat(real[:, None], steps, axis=1)

    def _places(self) -> np.ndarray:
        shape = (self.cluster.replicas, self.micro_batches, self.rows)
        return np.arange(math.prod(shape)).reshape(shape)[self.cluster.local_replicas]


def halves(config: Config, cluster: Cluster) -> int:
    """2 if a batch is computed as two halves side by side, and otherwise 1.

    XLA divides a small model's matmuls badly over a CPU's threads, and two half batches keep them
    busier. A user's block may take statistics over its batch, so it always gets the whole one,
    and so do experts, whose loads would have to be counted first.
    """
    model, size = config.model, config.train.batch_size
    if cluster.kind != "CPU" or cluster.replicas > 1:
        return 1
    if model.plugin_parts or "moe" in model.all_blocks:
        return 1
    if model.window:
        is_large = size * model.window * model.width >= _LEAST_VALUES_TO_HALVE
        gains = is_large and size % 2 == 0 and model.width <= _WIDEST_TO_HALVE
    else:
        gains = model.stem == "patches" and model.patch_count > 1 and size >= _LEAST_TO_HALVE
    return 2 if gains else 1


def training_layout(config: Config, cluster: Cluster) -> Layout:
    together = Augmentation.of(config.data).rows_together
    micro_batches = config.train.accumulate * halves(config, cluster)
    return Layout(config.train.examples_per_step, cluster, micro_batches, together)


def _order(seed: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(examples)


def positions(
    seed: int,
    steps: range,
    batch_size: int,
    examples: int,
    is_text: bool = False,
    order: Callable[[int, int, int], np.ndarray] = _order,
) -> np.ndarray:
    """(step, row): consecutive slices of one shuffled epoch after another."""
    epochs, places = np.divmod(
        np.arange(steps.start * batch_size, steps.stop * batch_size), examples
    )
    for epoch in range(epochs[0], epochs[-1] + 1):
        part = slice(*np.searchsorted(epochs, [epoch, epoch + 1]))
        if is_text and examples > _MOST_TO_SHUFFLE:
            places[part] = _strided(seed, epoch, examples, places[part])
        else:
            places[part] = order(seed, epoch, examples)[places[part]]
    return places.reshape(len(steps), batch_size)


def _strided(seed: int, epoch: int, examples: int, places: np.ndarray) -> np.ndarray:
    """An order that needs no list: long strides around the examples, which meet each one once."""
    random = np.random.default_rng([seed, _ORDER, epoch])
    start, stride = (
        int(random.integers(examples)),
        int(random.integers(examples // 4, examples // 2)),
    )
    while math.gcd(stride, examples) > 1:
        stride += 1
    return (start + stride * places.astype(object)) % examples  # Products may pass 64 bits.


def training_batches(
    split: Split, config: Config, cluster: Cluster, calls: Sequence[range]
) -> Iterator[tuple[Batch, np.ndarray]]:
    """For each range of steps, this worker's share of their batches, and their learning rates."""
    layout, augmentation = training_layout(config, cluster), Augmentation.of(config.data)
    seed, is_text = config.seed, bool(config.model.window)
    order = functools.lru_cache(maxsize=2)(_order)  # Each seed of a group keeps its own.

    def chosen(steps: range) -> np.ndarray:
        return layout.deal(positions(seed, steps, layout.examples, len(split), is_text, order))

    inputs = split.inputs(chosen(steps).ravel() for steps in calls)
    for steps, x in zip(calls, inputs, strict=True):
        where = chosen(steps)
        draws = np.zeros((len(steps), layout.examples, DRAWS), np.float32)
        for place, step in enumerate(steps if augmentation != Augmentation() else ()):
            random = np.random.default_rng([seed, _AUGMENT, step])
            draws[place] = augmentation.draw(random, layout.examples)
        seeds = [
            np.random.default_rng([seed, _DROPOUT, step]).integers(
                2**31 - 1, size=(cluster.replicas, layout.micro_batches), dtype=np.int32
            )[cluster.local_replicas]
            for step in steps
        ]
        batch = Batch(
            inputs=x.reshape(where.shape + x.shape[1:]),
            labels=split.labels_at(where),
            weights=layout.weights(len(steps), layout.examples),
            draws=layout.deal(draws),
            seeds=np.stack(seeds, axis=1),
        )
        yield batch, _rates(config, steps)


def group_batches(
    split: Split, configs: Sequence[Config], trials: int, cluster: Cluster, calls: Sequence[range]
) -> Iterator[tuple[Batch, np.ndarray, np.ndarray]]:
    """The same for a trainer of so many `trials`, with their weight decays."""
    configs = filled(configs, trials)
    by_seed = {config.seed: config for config in configs}
    feeds = {seed: training_batches(split, each, cluster, calls) for seed, each in by_seed.items()}
    decays = np.array([config.train.weight_decay for config in configs], np.float32)
    for steps in calls:
        drawn = {seed: next(feed) for seed, feed in feeds.items()}
        if trials == 1:
            yield *drawn[configs[0].seed], decays[0]
            continue
        arrays = zip(*(drawn[config.seed][0] for config in configs), strict=True)
        rates = np.stack([_rates(config, steps) for config in configs], 1)
        yield Batch(*(np.stack(each, 3) for each in arrays)), rates, decays


def filled(by_trial: Sequence[_Item], trials: int) -> list[_Item]:
    """Copies of the last trial fill a group's spare places, so one program serves any count."""
    return [*by_trial, *[by_trial[-1]] * (trials - len(by_trial))]


def _rates(config: Config, steps: range) -> np.ndarray:
    train = config.train
    return np.array(
        [optimizers.learning_rate(train, n, train.steps or 0) for n in steps], np.float32
    )


def evaluation_batches(split: Split, layout: Layout) -> Iterator[tuple[np.ndarray, ...]]:
    """(inputs, labels, places in the split, whether each is real), with axes (replica, row)."""
    starts = range(0, len(split), layout.examples)

    def chosen(start: int) -> np.ndarray:
        batch = np.arange(start, min(start + layout.examples, len(split)))
        return layout.deal(batch[None])[:, 0, 0]

    for start, x in zip(starts, split.inputs(chosen(s).ravel() for s in starts), strict=True):
        where = chosen(start)
        weights = layout.weights(1, min(layout.examples, len(split) - start))[:, 0, 0]
        yield x.reshape(where.shape + x.shape[1:]), split.labels[where], where, weights > 0


@contextlib.contextmanager
def ahead(items: Iterator[_Item]) -> Iterator[Iterator[_Item]]:
    """The same items. A thread prepares the next while the caller works on the last."""
    with ThreadPoolExecutor(1, "batches") as thread:

        def prepared() -> Iterator[_Item]:
            upcoming = thread.submit(next, items, None)
            while (item := upcoming.result()) is not None:
                upcoming = thread.submit(next, items, None)
                yield item

        yield prepared()
