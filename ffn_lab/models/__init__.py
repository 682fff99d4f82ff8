"""Stems, blocks and heads put together, and what they cost."""
