"""A plain PyTorch script: fused AdamW, with the lab's model, schedule and regularisation.

It takes a file with a list of jobs, and runs them one after another. It scores only the last
weights, and saves nothing.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
import torch_data
import torch_models


def share_of_rate(config: dict[str, Any], step: int) -> float:
    steps = config["train.steps"]
    warmup = round(config["train.warmup"] * steps)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        config["train.schedule"]
    ]


def loss_of(model: Any, x: torch.Tensor, y: torch.Tensor, smoothing: float) -> torch.Tensor:
    logits = model(x).flatten(0, -2)
    return torch.nn.functional.cross_entropy(logits, y.flatten(), label_smoothing=smoothing)


def run(job: dict[str, Any]) -> dict[str, Any]:
    config, device = job["config"], "cuda" if job["gpus"] else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config["runtime.tf32"]
    torch.manual_seed(config["seed"])
    x, y = torch_data.split(job, "train", device)
    model = torch_models.from_job(job).to(device)
    size, steps = config["train.batch_size"], config["train.steps"]
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, config["train.weight_decay"]), (False, 0.0))
    ]
    betas = config["train.adam_beta1"], config["train.adam_beta2"]
    optimizer = torch.optim.AdamW(groups, config["train.learning_rate"], betas, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: share_of_rate(config, n))
    # Models of one shape share what was compiled.
    step = torch.compile(loss_of) if job.get("compile") else loss_of
    order = torch.cat([torch.randperm(len(y)) for _ in range(math.ceil(steps * size / len(y)))])
    for rows in order[: steps * size].view(steps, size):
        with torch.autocast(device, torch.bfloat16, job.get("precision") == "bfloat16"):
            loss = step(model, x[rows], y[rows], config["train.label_smoothing"])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["train.clip_norm"])
        optimizer.step()
        schedule.step()

    def score(split: str) -> dict[str, float]:
        inputs, labels = torch_data.split(job, split, device)
        with torch.no_grad():
            logits = torch.cat([model(batch) for batch in inputs.split(size)])[labels >= 0]
        labels = labels[labels >= 0]
        return {
            "accuracy": float((logits.argmax(-1) == labels).double().mean()),
            "loss": float(torch.nn.functional.cross_entropy(logits, labels)),
        }

    splits = ["validation", *["test"] * (config["train.evaluation"] != "search")]
    params = sum(weight.numel() for weight in model.parameters())
    return {"params": params} | {split: score(split) for split in splits}


if __name__ == "__main__":
    print(json.dumps([run(job) for job in json.loads(Path(sys.argv[1]).read_text())]))
