"""Weights in the shape of what they look at: (filter, height, width, channels)."""

import keras
import numpy as np

from ffn_lab.layers import PatchEmbedding
from ffn_lab.layers.columns import ColumnFeatures
from ffn_lab.layers.token_mixing import SpatialGating, TokenLinear, TokenMixing
from ffn_lab.models import params
from ffn_lab.probes.taps import Anatomy, Block

MAX_FILTERS = 64


def first_filters(anatomy: Anatomy) -> np.ndarray | None:
    """The first layer's weights, as patches or as whole inputs. A table has no such picture."""
    core = anatomy.core
    if isinstance(core.layers[1], ColumnFeatures):
        return None
    infos = params.of(core)
    shape = core.input_shape[1:] + ((1,) if len(core.input_shape) == 2 else ())
    for layer in core.layers:
        if isinstance(layer, PatchEmbedding):
            shape = (*layer.window, layer.input.shape[-1])
    kernel = next(
        w for w, info in zip(core.trainable_variables, infos, strict=True) if info.is_matrix
    )
    return _as_images(kernel, shape)


def token_filters(anatomy: Anatomy) -> dict[int, np.ndarray]:
    """For each block that mixes tokens with weights, what its units read on the patch grid."""
    found = {}
    for block in anatomy.blocks:
        if isinstance(block.branch, TokenMixing | TokenLinear | SpatialGating):
            dense = (
                block.branch.up if isinstance(block.branch, TokenMixing) else block.branch.spatial
            )
            grid = anatomy.core.get_layer("stem").grid
            found[block.number] = _as_images(dense.kernel, (*grid, 1))
    return found


def promoted_tokens(anatomy: Anatomy, block: Block, unit: int, count: int) -> list[int]:
    """The tokens whose logits a hidden unit raises most by its direct path (Geva et al. 2022)."""
    down = getattr(block.branch, "down", None)
    if not isinstance(down, keras.layers.Dense):
        return []
    direction = down.kernel.value[unit][None, None]
    # The final norm is affine up to a positive scale, and the difference takes its shift out.
    logits = anatomy.uncapped_head(100 * direction) - anatomy.uncapped_head(0 * direction)
    return np.argsort(-logits.numpy()[0, 0])[:count].tolist()


def _as_images(kernel: keras.Variable, shape: tuple[int, ...]) -> np.ndarray:
    return kernel.numpy().T[:MAX_FILTERS].reshape(-1, *(1, 1, *shape)[-3:])
