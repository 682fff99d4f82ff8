"""Data sets that TensorFlow Datasets downloads and prepares."""
