"""Device profiles: the kernel configs that autotuning chose for a GPU."""
