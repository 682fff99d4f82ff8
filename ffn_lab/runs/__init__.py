"""One run or group of runs, from its settings to its summary."""
