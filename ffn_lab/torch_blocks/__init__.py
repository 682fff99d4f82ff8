"""Blocks that are written as a `torch.nn.Module`, and run in Keras. See docs/pytorch.md."""
