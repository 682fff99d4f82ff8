"""What each trainable weight is for. Weight decay, Muon, µP and stacking all read it here."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import keras

from ffn_lab.backend.tensors import Shape
from ffn_lab.errors import InputError
from ffn_lab.layers import MixerBlock, Residual, parts
from ffn_lab.layers.feedforward import HiddenLayer
from ffn_lab.models import declared, pieces, uses
from ffn_lab.models.layouts import Layout


class Role(enum.Enum):
    HIDDEN = "a matrix inside a block"
    STEM = "the matrix that reads the input"
    HEAD = "the matrix that gives the output"
    ROUTER = "the matrix that scores the experts"
    EMBEDDING = "a table of vectors"
    VECTOR = "a bias or a scale"


@dataclass(frozen=True)
class ParamInfo:
    path: str
    shape: tuple[int, ...]
    role: Role
    layout: Layout
    is_known: bool = True  # False where a plug-in's weight has a role that was guessed.
    is_multiplied: bool = False  # True for a table that a matmul reads, as a memory's keys are.
    parts: int = 1  # The matrices that are fused in it.
    # How many outputs each of those has in a row. Stored hashes of roles are made without it.
    run: int = field(default=0, repr=False)
    own_rate: float = 1.0  # From its layer's `rate_factors`.
    is_input: bool = False  # Whether it embeds the model's input, as the stem's tables do.
    base_matrix: tuple[int, int] | None = None  # Under µP, its `matrix` at the base width.

    @property
    def matrix(self) -> tuple[int, int]:
        """Fan-in and fan-out, of one matrix if it is a stack of several."""
        return self.layout.matrix

    @property
    def cut(self) -> pieces.Cut:
        return pieces.Cut(self.parts, self.run)

    @property
    def piece(self) -> tuple[int, int]:
        """The same for one of the matrices that are fused in it."""
        return self.matrix[0], self.matrix[1] // self.parts

    @property
    def experts(self) -> int:
        """The number of matrices in it."""
        return self.layout.count

    @property
    def is_matrix(self) -> bool:
        """Weight decay applies to these."""
        return self.role in (Role.HIDDEN, Role.STEM, Role.HEAD, Role.ROUTER)

    @property
    def growth(self) -> tuple[float, float]:
        """How many times larger its fan-in and fan-out are than at µP's base width.

        The head's fan-in does not count, because the model divides its input by that instead.
        """
        is_inner = self.role in (Role.HIDDEN, Role.ROUTER) or self.is_multiplied
        if self.base_matrix is None or not is_inner:
            return 1.0, 1.0
        return self.matrix[0] / self.base_matrix[0], self.matrix[1] / self.base_matrix[1]

    @property
    def size_multiplier(self) -> float:
        """µP's factor on its initial values. A matrix with a fixed fan-out is scaled as a head."""
        inputs, outputs = self.growth
        return 1 / (inputs if outputs == 1 else math.sqrt(inputs))

    def rate_multiplier(self, rule: str) -> float:
        """µP's factor on its learning rate, under adamw or muon (Yang et al. 2022, 2023).

        It keeps an update's spectral norm in proportion to √(fan-out / fan-in). That of Adam's is
        about √(fan-in × fan-out), and that of our Muon's is √(the larger of the two).
        """
        inputs, outputs = self.growth
        if rule != "muon" or self.base_matrix is None:
            return 1 / inputs
        base = self.base_matrix[0], self.base_matrix[1] // self.parts
        return math.sqrt(outputs / inputs * max(base) / max(self.piece))


def part_of(layer: keras.Layer) -> str:
    """Which of stem, blocks and head a core's layer belongs to."""
    return {"stem": "stem", "block": "blocks", "head": "head"}[layer.name.split("_")[0]]


def input_shape(core: keras.Model, layer: keras.Layer) -> Shape:
    """That of one example as a core's layer or its branch gets it. A text fills the context."""
    stream = keras.tree.flatten(layer.input)[0]  # The tokens may come after it.
    shape = (1, *(size or core.layers[1].context for size in stream.shape[1:]))
    wrapper = layer.tokens if isinstance(layer, MixerBlock) else layer
    return wrapper.shape_for_branch(shape) if isinstance(wrapper, Residual) else shape


def parts_of(layer: keras.Layer, shape: Shape) -> list[tuple[keras.Layer, Shape]]:
    """Its branches, norms and residual rules, each with the shape of its input."""
    if isinstance(layer, MixerBlock):
        return parts_of(layer.tokens, shape) + parts_of(layer.channels, shape)
    if not isinstance(layer, Residual):
        return [(layer, shape)]
    rule = [(layer.rule, layer.shape_for_rule(shape))] if layer.rule else []
    return [(part, shape) for part in (layer.branch, *layer.norms)] + rule


def of(
    core: keras.Model, base: keras.Model | None = None, *, by_shape: bool = False
) -> list[ParamInfo]:
    """One for each of the core's `trainable_variables`, in their order.

    `base` is the same model at µP's base width, and `by_shape` is `model.guess_roles`.
    """
    infos: dict[int, ParamInfo] = {}
    for layer in core.layers[1:]:
        matrices = {"stem": Role.STEM, "blocks": Role.HIDDEN, "head": Role.HEAD}[part_of(layer)]
        # The classic MLP has no stem: its first hidden layer reads the input.
        if isinstance(layer, HiddenLayer) and not any(info.is_matrix for info in infos.values()):
            matrices = Role.STEM
        infos |= of_layer(layer, input_shape(core, layer), matrices, by_shape)
    found = [infos[id(weight)] for weight in core.trainable_variables]
    return found if base is None else grown(found, of(base, by_shape=by_shape))


def grown(infos: Sequence[ParamInfo], narrow: Sequence[ParamInfo]) -> list[ParamInfo]:
    """A fan grows with the width if it differs in the same model at µP's base width."""
    if [len(info.shape) for info in infos] != [len(info.shape) for info in narrow]:
        raise InputError(
            "The model has other weights at model.base_width than at its own width, so µP cannot "
            "tell how each one grows. Set model.parametrization=standard."
        )
    return [replace(info, base_matrix=at.matrix) for info, at in zip(infos, narrow, strict=True)]


def of_layer(
    layer: keras.Layer, shape: Shape, matrices: Role = Role.HIDDEN, by_shape: bool = False
) -> dict[int, ParamInfo]:
    """By the weights' ids. A role comes from a declaration, a weight's layer, or its first use."""
    roles = {"matrix": matrices, "embedding": Role.EMBEDDING, "vector": Role.VECTOR}
    roles |= {"experts": matrices, "router": Role.ROUTER}
    told, rates = declared.roles(layer, by_shape), declared.rate_factors(layer)
    used: dict[int, uses.Use] = {}
    for part, own in () if by_shape else parts_of(layer, shape):
        if parts.holds_plugin(part) or any(id(w) not in told for w in part.trainable_variables):
            used |= uses.of(part, own).first
        if part.name == "residual":
            used |= {id(w): uses.Use("vector") for w in part.weights if _mixes_streams(w, own)}
    infos = {}
    for weight in layer.trainable_variables:
        use, (kind, layout) = used.get(id(weight)), told.get(id(weight)) or declared.guess(weight)
        if use and id(weight) not in told:
            kind = use.kind
        is_multiplied = bool(use and use.layout and kind == "embedding")
        if use and use.layout and (is_multiplied or id(weight) not in told):
            layout = use.layout
        elif kind == "vector" and not by_shape:
            layout = Layout.in_order(weight.shape, 0)
        is_plain_vector = kind == "vector" and sum(size > 1 for size in weight.shape) < 2
        cut = pieces.fitted(use.cut if use else pieces.WHOLE, layout.matrix[1])
        infos[id(weight)] = ParamInfo(
            weight.path,
            tuple(weight.shape),
            roles[kind],
            layout,
            is_known=bool(use) or id(weight) in told or is_plain_vector,
            is_multiplied=is_multiplied,
            parts=cut.parts,
            run=cut.run,
            own_rate=rates.get(id(weight), 1.0),
            is_input=matrices is Role.STEM and kind != "vector",
        )
    return infos


def _mixes_streams(weight: keras.Variable, shape: Shape) -> bool:
    """Whether a rule's weight holds only factors on whole streams, which must not decay."""
    streams = shape[2] if len(shape) == 4 else 1
    is_a_list = len(weight.shape) == 1 and weight.shape[0] % shape[-1]
    return bool(is_a_list) or max(weight.shape, default=1) <= streams + 2
