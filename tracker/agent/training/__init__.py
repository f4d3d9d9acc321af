"""A launcher's part of the checks in tracker/core/training, and those of its own machine's cores and GPUs."""
