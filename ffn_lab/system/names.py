"""The names of a model's parts: the lab's own, and those that plug-ins have registered.

They are kept apart from the layers, so that a misspelt one is refused before Keras loads.
"""

from collections.abc import Callable
from typing import Any

# Each gated block, and the activation of its gate.
GATED = {"glu": "sigmoid", "reglu": "relu", "geglu": "gelu", "swiglu": "silu", "bilinear": "none"}
# Both tables go by the setting of the model that chooses the part.
BUILT_IN = {
    "block": ("ffn", "moe", "dense", "none", "trees", *GATED),
    "activation": ("gelu", "gelu_tanh", "relu", "relu2", "silu", "tanh", "sigmoid", "none"),
    "norm": ("layer", "rms", "none"),
    "token_mixing": ("none", "mlp", "linear", "gating", "pool", "attention"),
    "residual": ("sum",),
}
WORDS = {kind: kind for kind in BUILT_IN} | {
    "token_mixing": "token mixer",
    "residual": "residual rule",
}
# The published blocks. Each is a plug-in in the file of its name in `ffn_lab/blocks/`.
CATALOGUE = (
    "star_relu",
    "leaky_relu2",
    "xielu",
    "polynorm",
    "clamped_swiglu",
    "sparse_geglu",
    "canon",
    "product_keys",
    "peer",
    "token_gate",
    "bigram_hash",
    "low_rank",
    "monarch",
    "kan",
)
REGISTERED: dict[str, dict[str, Any]] = {kind: {} for kind in BUILT_IN}
# The catalogue's classes, once they are imported. They are apart from the users', so that it does
# not matter which are registered first.
PUBLISHED: dict[str, Any] = {}
SYNONYMS = {"before": "pre", "after": "post", "around": "sandwich", "layernorm": "layer"}
SYNONYMS |= {"rmsnorm": "rms", "swish": "silu", "squared_relu": "relu2"}
SYNONYMS |= {"µp": "mup", "μp": "mup"}  # The micro sign, and the Greek letter.


def names_a_router(name: str) -> bool:
    """Such a layer or weight computes in float32, since rounded scores would tie."""
    return "router" in name.lower()


def known(kind: str) -> list[str]:
    """Every name that this setting can take now."""
    published = CATALOGUE if kind == "block" else ()
    return list(dict.fromkeys([*BUILT_IN[kind], *published, *REGISTERED[kind]]))


def plugged_in(kind: str) -> dict[str, Callable[..., Any]]:
    """The classes and functions of plug-ins. A user's takes the place of a published one."""
    return (PUBLISHED if kind == "block" else {}) | REGISTERED[kind]
