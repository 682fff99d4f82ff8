"""Checkpoints of others into our models, and ours out to transformers. See docs/inspecting.md."""
