"""A plain PyTorch script: AdamW, with the lab's model, schedule and regularisation."""

import json
import math
import sys

import torch
import torch_data
import torch_models


def main() -> None:
    job = json.loads(sys.argv[1])
    config, device = job["config"], "cuda" if job["gpus"] else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config["runtime.tf32"]
    torch.manual_seed(0)
    x, y = torch_data.split(job, "train", device)
    model = torch_models.from_job(job).to(device)
    size, count = config["train.batch_size"], len(y)
    steps = math.ceil(job["epochs"] * count / size)
    warmup = round(config["train.warmup"] * steps)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, config["train.weight_decay"]), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, job["rate"])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / (steps - warmup))
    )
    order = torch.cat([torch.randperm(count) for _ in range(math.ceil(job["epochs"]) + 1)])
    for rows in order[: steps * size].view(steps, size):
        loss = torch.nn.functional.cross_entropy(
            model(x[rows]),
            y[rows],
            label_smoothing=config["train.label_smoothing"],
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["train.clip_norm"])
        optimizer.step()
        schedule.step()

    def score(split: str) -> dict[str, float]:
        inputs, labels = torch_data.split(job, split, device)
        with torch.no_grad():
            guesses = torch.cat([model(batch).argmax(1) for batch in inputs.split(size)])
        return {"accuracy": float((guesses == labels).double().mean())}

    params = sum(weight.numel() for weight in model.parameters())
    print(json.dumps({"params": params, "validation": score("validation"), "test": score("test")}))


if __name__ == "__main__":
    main()
