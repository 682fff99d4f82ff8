"""Parameters and FLOPs by hand, and the sizes that a challenge can give each block."""

import numpy as np
import pytest

from ffn_lab.models import builder, cost, params
from ffn_lab.studies import matching
from ffn_lab.system.names import CATALOGUE
from tests.blocks.built import CONTEXT, TEXT, VOCABULARY, config

W, H = 32, 90  # The width, and `hidden`.
PLAIN, GATED = 2 * W * H, 3 * W * H
# 4 heads have two halves of 8 values, and 23 keys for each. A head reads 4 rows.
MEMORY_SEARCH = 4 * 2 * 8 * (W + 23)
# 8 heads use 2 experts each. That leaves 32·(90 − 16)/8 = 296 weights for a half: 5·(32 + 27).
PEER_SEARCH = 8 * 2 * 5 * (W + 27)
# The parameters, those that a token uses, and a token's multiply-adds.
COUNTS = {
    "star_relu": (PLAIN + 2, PLAIN + 2, PLAIN),
    "leaky_relu2": (PLAIN, PLAIN, PLAIN),
    "xielu": (PLAIN + 2, PLAIN + 2, PLAIN),
    "polynorm": (PLAIN + 4, PLAIN + 4, PLAIN),
    "clamped_swiglu": (GATED, GATED, GATED),
    "sparse_geglu": (GATED, GATED, GATED),
    "canon": (GATED + 2 * 4 * H,) * 3,
    "product_keys": (PLAIN + MEMORY_SEARCH + 23**2 * H, *[PLAIN + MEMORY_SEARCH + 4 * 4 * H] * 2),
    "peer": (PEER_SEARCH + 27**2 * 2 * W, *[PEER_SEARCH + 8 * 2 * 2 * W] * 2),
    "token_gate": (PLAIN + VOCABULARY * H, PLAIN + H, PLAIN),
    "bigram_hash": (PLAIN + 5 * VOCABULARY * W + 1, PLAIN + W + 1, PLAIN),
    "low_rank": (2 * 16 * (W + H),) * 3,
    "monarch": (2 * 2 * (16 * 16 + 16 * 45),) * 3,
    "kan": (2 * W * 10 * 9,) * 3,  # 10 units, and 9 weights on an edge.
}


def counts(name, width=W, **arguments):
    model = config(name, width, **arguments).model
    model = model.model_copy(update={"depth": 1, "token_mixing": "none", "norm": "none"})
    (layer,) = (layer for layer in cost.measure(model, TEXT).layers if layer.part == "blocks")
    return layer.params, layer.active_params, layer.flops / (2 * CONTEXT)


@pytest.mark.parametrize("name", CATALOGUE)
def test_parameters_and_flops_are_those_counted_by_hand(name):
    assert counts(name, hidden=H) == COUNTS[name]


def test_from_a_width_of_256_the_memories_read_as_many_rows_as_in_their_papers():
    for name, rows in (("product_keys", 4 * 32), ("peer", 8 * 16)):
        for width in (256, 512):
            block = builder.feedforward(config(name, width).model, TEXT, name, 0.25, (0, 2))
            block.build((1, CONTEXT, width))
            assert block.heads * block.k == rows


@pytest.mark.slow
@pytest.mark.parametrize("name", ["peer", "monarch", "kan"])
def test_a_block_that_rounds_hidden_grows_in_steps_under_4_percent_of_gelu(name):
    steps = np.diff([counts(name, hidden=hidden)[1] for hidden in range(120, 131)])
    assert steps.min() >= 0 and 0 < steps.max() < 0.04 * 8 * W**2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["product_keys", "peer", "low_rank", "monarch", "kan"])
def test_a_block_can_be_matched_with_gelu_at_the_smallest_width(name):
    assert counts(name, hidden=1)[1] < counts(name, hidden=H)[1]
    arms = {
        block: (config(block).model, lambda m: cost.measure(m, TEXT)) for block in ("ffn", name)
    }
    model = matching.match(arms, "active", "first", {name: "ffn"})[0][name]
    active = counts(name, hidden=round(model.expansion * W))[1]
    assert model.width == W and active == pytest.approx(8 * W**2, rel=0.02)


@pytest.mark.slow
def test_mup_treats_a_table_as_a_matrix_only_where_its_rows_are_multiplied_with_the_input():
    def rates(name):
        infos = params.of(*builder.build(config(name, 128).model, TEXT, seed=0))
        return {
            info.path.partition("feedforward/")[2]: info.rate_multiplier("adamw") * info.own_rate
            for info in infos
            if info.role is params.Role.EMBEDDING and info.path.startswith("block_1")
        }

    assert rates("peer") == {"up": 64 / 128, "down": 1}
    assert rates("product_keys") == {"values": 10}
    assert rates("token_gate") == {"table/embeddings": 1}


@pytest.mark.parametrize("name", ["xielu", "peer", "kan"])
def test_bare_weights_have_the_same_roles_in_bfloat16(name):
    model = config(name).model.model_copy(update={"depth": 1})
    plain, mixed = (builder.build_core(model, TEXT, precision=p) for p in ("float32", "bfloat16"))
    assert params.of(mixed) == params.of(plain)
