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
from ffn_lab.models import builder, declared, initial, params, uses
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
    counts_all_experts: bool = False  # Of a plug-in that does not say how many a token uses.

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
            layers = tuple(_layers(core, model))
            weights = tuple(params.of(core, by_shape=model.guess_roles))
            unreached = initial.unreached(core, model)
            blocks = [*_plugin_blocks(core)]
            has_biases = any(_has_biases(*block) for block in blocks)
            counts_all = any(hides_experts(*block) for block in blocks)
            return Cost(spec.input_shape, layers, weights, unreached, has_biases, counts_all)

    # Keras lists the variables that it has yet to allocate, one list a thread, and would allocate
    # these at its next chance. The list ends with the thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(outline).result()


def hides_experts(block: keras.Layer, shape: Shape) -> bool:
    """Whether it has experts that it does not look up, and no `active_parameters`."""
    known = {id(weight) for mixture in builder.mixtures(block) for weight in mixture.weights}
    experts = {k for k, told in declared.roles(block, True).items() if told.kind == "experts"}
    hidden = experts - known - uses.of(block, shape).looked_up.keys()
    return bool(hidden) and declared.active_parameters(block) is None


def _layers(core: keras.Model, model: ModelConfig) -> Iterator[LayerCost]:
    counted: set[int] = set()  # A weight that several layers share counts where it first occurs.
    for layer in core.layers[1:]:
        shape = params.input_shape(core, layer)
        output = tuple(size or model.context for size in layer.output.shape[1:])
        for piece in builder.pieces(layer):
            inner = piece.branch if isinstance(piece, Residual) else piece
            products = [_multiply_adds(*part) for part in params.parts_of(piece, shape)]
            attends = isinstance(inner, _ATTENTION) or (
                registry.is_plugin(inner) and uses.of(inner, shape).attention
            )
            hidden = _hidden_values(inner, shape) if inner is not piece else 0
            yield LayerCost(
                name=layer.name if piece is layer else f"{layer.name}/{piece.name}",
                part=params.part_of(layer),
                kind=type(inner).__name__,
                feedforward_params=_params(inner, counted) if builder.is_feedforward(piece) else 0,
                output_shape=output,
                params=_params(piece, counted),
                active_params=_params(piece, counted) - _idle_params(inner, shape, counted),
                flops=None if None in products else 2 * sum(filter(None, products)),
                activations=3 * math.prod(output) + 2 * hidden,
                scores=model.heads * shape[1] ** 2 if attends else 0,
            )
            counted.update(map(id, piece.weights))


def _plugin_blocks(core: keras.Model) -> Iterator[tuple[keras.Layer, Shape]]:
    for index, piece in builder.feedforwards(core).items():
        if isinstance(piece, Residual) and registry.is_plugin(piece.branch):
            yield piece.branch, params.input_shape(core, core.get_layer(f"block_{index + 1}"))


def _has_biases(block: keras.Layer, shape: Shape) -> bool:
    """Whether it adds a learned vector to its units, other than in a norm."""
    first = uses.of(block, shape).first
    weights = (w for w in block.trainable_weights if w.name.rpartition(".")[2] != "beta")
    return any(id(weight) in first and first[id(weight)].is_shift for weight in weights)


def _params(layer: keras.Layer, counted: set[int]) -> int:
    return sum(math.prod(w.shape) for w in layer.trainable_weights if id(w) not in counted)


def _idle_params(branch: keras.Layer, shape: Shape, counted: set[int]) -> int:
    """Those that one token does not use."""
    if (active := declared.active_parameters(branch)) is not None:
        return max(0, _params(branch, counted) - active)
    return _unread_params(branch, shape, counted)


def _unread_params(branch: keras.Layer, shape: Shape, counted: set[int]) -> int:
    """The built-in mixture's other experts, and the other rows of a plug-in's tables."""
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
    traced = uses.of(layer, shape).multiply_adds
    if not traced or declared.active_parameters(layer) is None:
        return traced
    # A mixture that is written with masks multiplies each token with the experts that it drops.
    dropped = max(0, _idle_params(layer, shape, set()) - _unread_params(layer, shape, set()))
    return max(0, traced - parts.rows(shape) * dropped)
