"""The PyTorch front end, which starts in `trace`."""
