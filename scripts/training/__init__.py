"""The training benchmark of the torch.distributed backend. See `python -m scripts.training --help`."""
