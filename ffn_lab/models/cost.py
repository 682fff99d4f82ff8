"""A model's shapes, parameters and FLOPs, found without allocating its weights."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import keras

from ffn_lab.backend.tensors import Shape
from ffn_lab.config import ModelConfig
from ffn_lab.layers import FeedForward, MixtureOfExperts, Residual, parts, registry
from ffn_lab.layers.attention import GroupedAttention, SelfAttention
from ffn_lab.models import builder, initial, params, uses
from ffn_lab.models.params import ParamInfo
from ffn_lab.store.run import Size
from ffn_lab.store.spec import DataSpec, dimensions

_ATTENTION = SelfAttention | GroupedAttention


@dataclass(frozen=True)
class LayerCost:
    name: str
    part: str
    kind: str
    output_shape: tuple[int, ...]
    params: int
    active_params: int  # Without the experts and the rows of tables that one token does not use.
    feedforward_params: int
    flops: int | None  # Twice the multiply-adds of one example's matmuls.
    activations: int  # About how many numbers one example leaves for the backward pass.
    scores: int  # And how many more, if attention's scores are written to memory.


@dataclass(frozen=True)
class Cost:
    input_shape: tuple[int, ...]
    layers: tuple[LayerCost, ...]
    weights: tuple[ParamInfo, ...]  # The trainable ones.
    unreached: tuple[str, ...]  # Settings that find nothing to act on in a plug-in's block.
    plugin_has_biases: bool = False

    @property
    def params(self) -> int:
        return sum(layer.params for layer in self.layers)

    @property
    def active(self) -> int:
        return sum(layer.active_params for layer in self.layers)

    @property
    def blocks(self) -> int:
        """The active parameters without the embeddings and the head."""
        return sum(layer.active_params for layer in self.layers if layer.part == "blocks")

    def own(self, kind: str) -> int:
        """How much of `params`, `active`, `blocks` or `flops` is the feedforward layers'."""
        layers = [layer for layer in self.layers if layer.feedforward_params]
        if kind == "flops":
            return sum(layer.flops or 0 for layer in layers)
        idle = 0 if kind == "params" else sum(each.params - each.active_params for each in layers)
        return sum(layer.feedforward_params for layer in layers) - idle

    @property
    def flops(self) -> int | None:
        counts = [layer.flops for layer in self.layers]
        return None if None in counts else sum(filter(None, counts))

    @property
    def feedforward_share(self) -> float:
        return sum(layer.feedforward_params for layer in self.layers) / self.params

    @property
    def activations(self) -> int:
        return sum(layer.activations for layer in self.layers)

    @property
    def scores(self) -> int:
        return sum(layer.scores for layer in self.layers)

    def size(self) -> Size:
        by_part = {
            part: sum(layer.params for layer in self.layers if layer.part == part)
            for part in ("stem", "blocks", "head")
        }
        return Size(
            params=self.params,
            active_params=self.active,
            params_by_part=by_part,
            flops_per_example=self.flops,
        )

    def table(self) -> tuple[list[str], list[list[str]]]:
        """A header and rows of text."""
        rows = [["input", "", dimensions(self.input_shape), "", ""]]
        rows += [
            [row.name, row.kind, dimensions(row.output_shape), count(row.params), count(row.flops)]
            for row in self.layers
        ]
        rows.append(["total", "", "", count(self.params), count(self.flops)])
        return ["layer", "kind", "output", "parameters", "FLOPs per example"], rows


def count(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def measure(model: ModelConfig, spec: DataSpec) -> Cost:
    def outline() -> Cost:
        with keras.StatelessScope(initialize_variables=False):
            core = builder.build_core(model, spec)
            layers = tuple(_layers(core, model.context))
            weights = tuple(params.of(core, by_shape=model.guess_roles))
            unreached = initial.unreached(core, model)
            return Cost(spec.input_shape, layers, weights, unreached, _has_biases(core))

    # Keras lists the variables that it has yet to allocate, one list a thread, and would allocate
    # these at its next chance. The list ends with the thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(outline).result()


def _layers(core: keras.Model, context: int) -> Iterator[LayerCost]:
    counted: set[int] = set()  # A weight that several layers share counts where it first occurs.
    for layer in core.layers[1:]:
        shape = params.input_shape(core, layer)
        output = tuple(size or context for size in layer.output.shape[1:])
        for piece in builder.pieces(layer):
            inner = piece.branch if isinstance(piece, Residual) else piece
            products = _multiply_adds(inner, shape)
            hidden = _hidden_values(inner, shape) if inner is not piece else 0
            yield LayerCost(
                name=layer.name if piece is layer else f"{layer.name}/{piece.name}",
                part=params.part_of(layer),
                kind=type(inner).__name__,
                feedforward_params=_params(inner, counted) if builder.is_feedforward(piece) else 0,
                output_shape=output,
                params=_params(piece, counted),
                active_params=_params(piece, counted) - _idle_params(inner, shape, counted),
                flops=None if products is None else 2 * products,
                activations=3 * math.prod(output) + 2 * hidden,
                scores=inner.heads * shape[1] ** 2 if isinstance(inner, _ATTENTION) else 0,
            )
            counted.update(map(id, piece.weights))


def _has_biases(core: keras.Model) -> bool:
    """Whether a plug-in's block adds a learned vector to its units, other than in a norm."""
    for index, piece in builder.feedforwards(core).items():
        if isinstance(piece, Residual) and registry.is_plugin(piece.branch):
            shape = params.input_shape(core, core.get_layer(f"block_{index + 1}"))
            first = uses.of(piece.branch, shape).first
            for weight in piece.branch.trainable_weights:
                is_in_norm = weight.name.rpartition(".")[2] == "beta"
                if id(weight) in first and first[id(weight)].is_shift and not is_in_norm:
                    return True
    return False


def _params(layer: keras.Layer, counted: set[int]) -> int:
    return sum(math.prod(w.shape) for w in layer.trainable_weights if id(w) not in counted)


def _idle_params(branch: keras.Layer, shape: Shape, counted: set[int]) -> int:
    """Those that one token does not use: other experts, and other rows of a plug-in's tables."""
    mixtures = builder.mixtures(branch)
    idle = sum(m.idle_params for m in mixtures if m.trainable and id(m.up.kernel) not in counted)
    if not parts.holds_plugin(branch):
        return idle
    done = counted | {id(weight) for mixture in mixtures for weight in mixture.weights}
    looked_up = uses.of(branch, shape).looked_up
    for weight in branch.trainable_weights:
        if id(weight) in looked_up and id(weight) not in done:
            read = math.ceil(looked_up[id(weight)] / parts.rows(shape))
            idle += max(0, math.prod(weight.shape) - read)
    return idle


def _hidden_values(branch: keras.Layer, shape: Shape) -> int:
    if isinstance(branch, MixtureOfExperts):
        units = (branch.top_k + branch.shared) * branch.units + branch.top_k * branch.experts
        return int(parts.rows(shape) * (units + branch.top_k * shape[-1]))
    inputs, units = branch.up.kernel.shape if isinstance(branch, FeedForward) else (1, 4)
    return math.prod(shape[1:]) // inputs * units


def _multiply_adds(layer: keras.Layer, shape: Shape) -> int | None:
    if hasattr(layer, "multiply_adds"):
        return int(layer.multiply_adds(shape))
    if isinstance(layer, keras.layers.Dense):
        return parts.rows(shape) * parts.kernel_size(layer)
    if type(layer).__module__.startswith("keras."):
        return 0  # Flatten, a norm or a mean.
    return uses.of(layer, shape).multiply_adds
