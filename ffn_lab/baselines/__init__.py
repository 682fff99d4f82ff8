"""Models that are not neural networks, to compare with."""
