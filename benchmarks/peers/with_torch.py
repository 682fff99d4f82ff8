"""PyTorch as a peer: fused AdamW, the data as one tensor on the device, DDP for two replicas."""

import json
import sys
import tempfile
from typing import Any

import numpy as np
import torch
from rounds import Rounds
from torch_models import Stack


def train(rank: int, job: dict[str, Any], meeting: str) -> None:
    config, on_gpu = job["config"], bool(job["gpus"])
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config["runtime.tf32"]
    replicas, size = config["runtime.replicas"] or 1, config["train.batch_size"]
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    with np.load(job["data"]) as data:
        x = torch.from_numpy(data["x_train"]).to(device).float().permute(0, 3, 1, 2)
        y = torch.from_numpy(data["y_train"]).to(device).long()
    x = (x - x.mean()) / x.std()
    model: Any = Stack(config, x.shape[-1], x.shape[1], len(job["spec"]["classes"])).to(device)
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    rounds = Rounds(sum(weight.numel() for weight in model.parameters()), finish)
    if replicas > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // replicas))
        torch.distributed.init_process_group(
            "nccl" if on_gpu else "gloo", f"file://{meeting}", rank=rank, world_size=replicas
        )
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    model = torch.compile(model) if job["compile"] else model
    while True:
        for rows in torch.randperm(len(x), device=device)[: len(x) // size * size].view(-1, size):
            own = rows[rank::replicas]
            with torch.autocast(device.type, torch.bfloat16, job["precision"] == "bfloat16"):
                loss = torch.nn.functional.cross_entropy(model(x[own]), y[own])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if rank == 0:  # The others wait for it in the next sum.
                rounds.tick(size)


def main() -> None:
    job = json.loads(sys.argv[1])
    meeting = tempfile.mkdtemp(dir=job["folder"]) + "/meeting"
    for rank in range(1, job["config"]["runtime.replicas"] or 1):
        torch.multiprocessing.get_context("spawn").Process(
            target=train, args=(rank, job, meeting)
        ).start()
    train(0, job, meeting)


if __name__ == "__main__":
    main()
