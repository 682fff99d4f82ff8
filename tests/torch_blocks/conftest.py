import importlib.util

# `make test-torch` runs these, in an environment that has PyTorch.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
