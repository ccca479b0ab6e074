"""`ninfer doctor`: checks the machine, and a model's kernels against the reference."""
