"""From a spec to its plan. It needs the data and the models, so a worker runs it."""
