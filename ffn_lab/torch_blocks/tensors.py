"""The tensors that a module holds."""

import copy

import torch

from ffn_lab.backend import torch_private


def of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain attributes. Any of them may have been drawn from the seed."""
    found = dict(module.named_parameters(remove_duplicate=False))
    found |= module.named_buffers(remove_duplicate=False)
    for prefix, part in module.named_modules():
        plain = torch_private.plain_tensors(part)
        found |= {
            f"{prefix}.{name}".lstrip("."): tensor for name, tensor in plain if tensor.is_leaf
        }
    return found


def copied(module: torch.nn.Module) -> torch.nn.Module:
    """`deepcopy` alone refuses a computed tensor, such as the one that `weight_norm` keeps."""
    plain = (t for part in module.modules() for _, t in torch_private.plain_tensors(part))
    return copy.deepcopy(module, {id(t): t.detach().clone() for t in plain if not t.is_leaf})


def is_trained(tensor: object) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and bool(tensor.requires_grad)


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
