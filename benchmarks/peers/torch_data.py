"""The lab's splits as tensors on the device."""

from typing import Any

import numpy as np
import torch


def splits(job: dict[str, Any], device: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Standardised images with their channels first, or windows of token ids, and the labels."""
    found = {}
    with np.load(job["data"]) as arrays:
        for name in ("train", "validation", "test"):
            x, y = (torch.from_numpy(arrays[f"{part}_{name}"]).to(device) for part in "xy")
            if x.ndim == 4:
                x = (x.float().permute(0, 3, 1, 2) - job["spec"]["mean"][0]) / job["spec"]["std"][0]
            found[name] = x, y
    return found
