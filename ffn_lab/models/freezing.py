"""Which weights `train.only` leaves as they are."""

from collections.abc import Collection

import keras

from ffn_lab.errors import InputError
from ffn_lab.models import builder, params


def frozen(core: keras.Model, only: Collection[int | str]) -> set[int]:
    """Their ids. A layer is trained with its norm, and a shared weight if any of its owners is."""
    if not only:
        return set()
    trained: set[int] = set()
    for layer in core.layers[1:]:
        for piece in builder.pieces(layer):
            names: set[int | str] = {params.part_of(layer).replace("blocks", "token_mixing")}
            if builder.is_feedforward(piece):
                names = {"feedforward", builder.layer_index(layer.name)}
            if names & set(only):
                trained.update(map(id, piece.weights))
    if trained.isdisjoint(map(id, core.trainable_variables)):
        raise InputError("train.only names no part of this model that has weights.")
    return set(map(id, core.weights)) - trained
