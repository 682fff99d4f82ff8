"""The lab's splits as tensors on the device."""

from typing import Any

import numpy as np
import torch


def split(job: dict[str, Any], name: str, device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Standardised images with their channels first, or windows of token ids, and the labels."""
    with np.load(job["data"]) as arrays:
        x, y = (torch.from_numpy(arrays[f"{part}_{name}"]).to(device) for part in "xy")
    if x.ndim == 4:
        x = (x.float().permute(0, 3, 1, 2) - job["spec"]["mean"][0]) / job["spec"]["std"][0]
    return x, y.long()
