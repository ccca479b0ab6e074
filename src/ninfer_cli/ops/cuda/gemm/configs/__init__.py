"""The candidate tile configs of a GEMM, and their default order."""
