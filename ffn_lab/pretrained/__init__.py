"""Other people's checkpoints into our models. See docs/pretrained.md."""
