"""The strategy, the step, the optimizers, the loop and its checkpoints."""
