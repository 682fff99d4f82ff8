"""Plans trials, matches budgets, tunes, and hands trials to workers."""
