"""One of each layer, with the shape of an example that it takes. It imports Keras alone."""

from ffn_lab import layers
from ffn_lab.layers import attention, backbone, columns, feedforward, token_mixing

TOKENS = (6, 8)
CASES = {
    "feedforward": (lambda: layers.FeedForward(dropout=0.1), TOKENS),
    "bottleneck": (lambda: layers.FeedForward(expansion=0.25, use_bias=False), (8,)),
    "gated": (lambda: layers.GatedFeedForward(activation="gelu"), TOKENS),
    # Every expert is chosen, so that rounding in a narrow precision cannot change the choice.
    "experts": (lambda: layers.MixtureOfExperts(experts=3, top_k=3, shared=1), TOKENS),
    "hidden": (lambda: feedforward.HiddenLayer(5, dropout=0.1), (8,)),
    "residual": (
        lambda: layers.Residual(
            layers.FeedForward(7),
            norm="rms",
            norm_position="sandwich",
            stochastic_depth=0.1,
            layer_scale=0.5,
        ),
        TOKENS,
    ),
    "token_mlp": (lambda: layers.TokenMixing(5), TOKENS),
    "token_linear": (token_mixing.TokenLinear, TOKENS),
    "token_gating": (lambda: token_mixing.SpatialGating(5), TOKENS),
    "token_pooling": (token_mixing.TokenPooling, TOKENS),
    "attention": (lambda: attention.SelfAttention(2, causal=True), TOKENS),
    "grouped": (
        lambda: attention.GroupedAttention(2, kv_heads=1, rotary_base=100, qk_norm=True),
        TOKENS,
    ),
    "embedding_norm": (backbone.EmbeddingNorm, TOKENS),
    "logit_cap": (lambda: backbone.LogitCap(2.0), TOKENS),
    "mixer": (lambda: layers.MixerBlock(5, residual={"dropout": 0.1}), TOKENS),
    "patches": (lambda: layers.PatchEmbedding(5, (2, 3), overlap=1, positions=True), (4, 9, 2)),
    "column_features": (lambda: columns.ColumnFeatures([0, 0], [True, False]), (2,)),
    "column_tokens": (lambda: columns.ColumnTokens(5, codes=[0, 0], flagged=[True, False]), (2,)),
    "signal": (lambda: layers.PatchEmbedding(5), (32, 1)),
}
# The layers in which a padded token has no effect on the others.
KEEP_PADDING_APART = ("feedforward", "bottleneck", "gated", "hidden", "residual", "attention")
KEEP_PADDING_APART += ("grouped", "experts")
