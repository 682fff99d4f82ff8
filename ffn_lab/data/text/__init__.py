"""Texts, as tokens and as windows of them."""
