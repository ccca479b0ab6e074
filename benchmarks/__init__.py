"""Measures the figures of `docs/performance.md`, and writes them into it. `docs/bench.md` says how."""
