"""The settings: what they are, where they come from, and how they are read."""

from ffn_lab.config.data import DataConfig
from ffn_lab.config.model import ModelConfig
from ffn_lab.config.schema import Config, RuntimeConfig, TrainConfig

__all__ = ["Config", "DataConfig", "ModelConfig", "RuntimeConfig", "TrainConfig"]
