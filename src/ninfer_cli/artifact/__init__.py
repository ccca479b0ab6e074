"""Model files in NInfer's `.ninfer` v3 format: reading, writing, converting and fetching them."""
