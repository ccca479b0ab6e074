# docker compose run --rm ninfer download qwen38-27b
# docker compose up
name: ninfer

services:
  ninfer:
    build: .
    command: [run, qwen38-27b]
    # Only this machine can connect. Set NINFER_API_KEY before you remove the address.
    ports: ["127.0.0.1:8080:8080"]
    # Each is passed on if it is set.
    environment:
      - NINFER_API_KEY
      - NINFER_ALLOW_HOST
      - NINFER_MODEL
      - NINFER_CHAT_TEMPLATE
      - NINFER_CONTEXT
      - NINFER_CONCURRENCY
      - NINFER_KV_CAPACITY
      - NINFER_KV_DTYPE
      - NINFER_PREFILL_CHUNK
      - NINFER_HOST_STATE_SLOTS
      - NINFER_SPEC
      - NINFER_DRAFT_TOKENS
      - NINFER_VISION
      - NINFER_VISION_RESIDENCY
      - HF_TOKEN
    volumes:
      - models:/models
      - cache:/cache
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    restart: unless-stopped
    # Time for --disk-kv-path to save the cache.
    stop_grace_period: 1m

volumes:
  models:
  cache:
