"""What every launcher uses: memory, pass inputs, CUDA graphs and dispatch."""
