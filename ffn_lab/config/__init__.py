"""The settings: what they are, where they come from, and how they are read."""

from ffn_lab.config.schema import Config, DataConfig, ModelConfig, RuntimeConfig, TrainConfig

__all__ = ["Config", "DataConfig", "ModelConfig", "RuntimeConfig", "TrainConfig"]
