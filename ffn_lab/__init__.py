"""A lab for the feedforward block of transformers. Start at `ffn_lab.api` or `ffn_lab.layers`."""

__version__ = "0.1.0"
