"""LLM inference for quantised Qwen3.5-family models."""
