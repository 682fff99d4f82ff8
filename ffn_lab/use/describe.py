"""A model's shapes, parameters and FLOPs."""

from collections.abc import Sequence

from ffn_lab.config import Config
from ffn_lab.data import sources
from ffn_lab.data.text import cache
from ffn_lab.errors import InputError
from ffn_lab.models import cost, params
from ffn_lab.models.params import ParamInfo
from ffn_lab.store.answers import DescribedLayer, DescribedWeight, Description
from ffn_lab.store.spec import DataSpec, dimensions
from ffn_lab.system.console import say, show_table, warn
from ffn_lab.training import optimizers


def describe(
    config: Config, shape: tuple[int, ...] | None, classes: int | None, weights: bool = False
) -> Description:
    spec = _spec(config, shape, classes)
    measured = cost.measure(config.model, spec)
    show_table(*measured.table(), range(2))
    if measured.active < measured.params:
        say(f"One token uses {measured.active:,} active parameters, and the FLOPs are for those.")
    if measured.counts_all_experts:
        warn("All of the block's experts count as active. Give it a method active_parameters().")
    say(f"Feedforward layers hold {measured.feedforward_share:.1%} of the parameters.")
    return Description(
        model=config.model.name,
        input_shape=spec.input_shape,
        classes=len(spec.classes),
        **dict(measured.size()),
        feedforward_share=measured.feedforward_share,
        layers=[DescribedLayer.model_validate(vars(layer)) for layer in measured.layers],
        weights=_weights(config, spec, measured.weights) if weights else None,
    )


def _weights(config: Config, spec: DataSpec, infos: Sequence[ParamInfo]) -> list[DescribedWeight]:
    model, optimizer = config.model, config.train.optimizer
    if model.width_ratio != 1:
        infos = params.grown(infos, cost.measure(model.at_width(model.base_width), spec).weights)
    found = [
        DescribedWeight(
            path=info.path,
            shape=info.shape,
            role=info.role.name.lower(),
            fan_in=info.matrix[0],
            fan_out=info.matrix[1],
            optimizer=optimizers.rule(optimizer, info),
            decay=info.is_matrix,
            rate_factor=optimizers.rate_factor(config.train, info),
        )
        for info in infos
    ]
    header = ["weight", "shape", "role", "fan-in", "fan-out", "optimizer", "decay", "rate factor"]
    rows = [
        [
            *(row.path, dimensions(row.shape) or "scalar"),
            row.role if info.is_known else f"{row.role} (guessed)",
            *(f"{row.fan_in:,}", f"{row.fan_out:,}", row.optimizer),
            *("yes" if row.decay else "no", f"{row.rate_factor:.3g}"),
        ]
        for row, info in zip(found, infos, strict=True)
    ]
    show_table(header, rows, range(3))
    return found


def _spec(config: Config, shape: tuple[int, ...] | None, classes: int | None) -> DataSpec:
    size, context = config.data.image_size, config.model.context
    is_text = config.model.stem == "tokens"
    if is_text and shape:
        raise InputError(
            "A text has no --input_shape. Set model.context, and --classes for its vocabulary."
        )
    name, usual_classes = "the input", 10
    usual_shape: tuple[int, ...] = (context,) if is_text else (28, 28, 1)
    if is_text and not (config.data.dataset or classes):
        usual_classes = cache.vocabulary_size(config.data.tokens)
    if config.data.dataset and not ((shape or is_text) and classes):
        known = sources.load(config.data, context=config.model.window)[0].spec
        if not (shape or classes):
            return known
        name, usual_shape, usual_classes = known.name, known.input_shape, len(known.classes)
    elif size:  # The published Mixers, as their paper counts them.
        usual_shape, usual_classes = (size[0], size[-1], 3), 1000
    labels = tuple(map(str, range(classes or usual_classes)))
    return DataSpec(
        name=name,
        input_shape=shape or usual_shape,
        classes=labels,
        tokens=config.data.tokens if is_text else None,
    )
