"""Made-up data with known answers. RandomState is used because its stream is frozen."""

import numpy as np

from ffn_lab.config import DataConfig
from ffn_lab.config.kinds import FACT_VALUES, TASK_PREFIX, TASKS, task_named
from ffn_lab.data.dataset import Source
from ffn_lab.data.rows import InMemory, Split
from ffn_lab.errors import InputError, either

KEY_SIZE = 64
BITS, RELEVANT_BITS = 40, [5, 17, 31]
_HELD_OUT = 1000


def load(name: str, config: DataConfig) -> Source:
    """It makes as many training examples as `data.train_examples` asks for."""
    if not (task := task_named(name)):
        raise InputError(f"There is no {name}. Use {either(TASK_PREFIX + t for t in TASKS)}.")
    if config.target or config.task != "auto":
        raise InputError(f"{name} has its own target. Leave out data.target and data.task.")
    draw, classes, usual = {
        "facts": (_facts, FACT_VALUES, 1000),
        "smooth": (_smooth, 0, 4096),
        "parity": (_parity, 2, 2**17),
    }[task]

    def split(seed: int, count: int) -> Split:
        inputs, labels = draw(seed, count)
        return Split.whole(InMemory(inputs.astype(np.float32)), labels)

    named = name, "the lab", tuple(map(str, range(classes)))
    train = split(0, config.train_examples or usual)
    if task == "facts":
        note = "A fact cannot be guessed, so all three splits hold the same ones."
        return Source(*named, train, is_learned_by_heart=True, notes=(note,))
    return Source(*named, train, split(1, _HELD_OUT), split(2, _HELD_OUT))


def _facts(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The keys are random, so values that take turns are as good as random ones."""
    keys = np.random.RandomState(seed).standard_normal((count, KEY_SIZE))
    return keys, np.arange(count) % FACT_VALUES


def _smooth(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """An angle, as a point on a circle. On a line, every unit's kink would start at zero."""
    angle = np.random.RandomState(seed).uniform(-np.pi, np.pi, count)
    return np.stack([np.cos(angle), np.sin(angle)], 1), np.sin(3 * angle)


def _parity(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    bits = np.random.RandomState(seed).randint(2, size=(count, BITS))
    return bits, bits[:, RELEVANT_BITS].sum(1) % 2
