# One image for every GPU: kernels are compiled at the first start, by the NVRTC that pip installs.
# The NVIDIA Container Toolkit brings the driver.
ARG BASE=python:3.13-slim-trixie

FROM ${BASE} AS build
# cuda12 in place of cuda13 serves Volta and drivers older than 580. Add ray for --replicas.
ARG EXTRAS=cuda13,video
COPY pyproject.toml README.md LICENSE models.toml /source/
COPY src /source/src
RUN python -m venv /opt/ninfer && /opt/ninfer/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --home-dir /cache --no-create-home ninfer \
    && install -d -o ninfer -g ninfer /models /cache
COPY --from=build /opt/ninfer /opt/ninfer
ENV PATH=/opt/ninfer/bin:$PATH \
    PYTHONSAFEPATH=1 \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    NINFER_MODEL_DIR=/models \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /cache
VOLUME ["/models", "/cache"]
EXPOSE 8080
# A first start also compiles kernels and measures the card.
HEALTHCHECK --interval=30s --timeout=15s --start-period=15m CMD ["python", "-m", "ninfer_cli.cli.docker_entry", "health"]
# Process 1 ignores a signal that it has no handler for, so tini takes that place.
ENTRYPOINT ["tini", "--", "python", "-m", "ninfer_cli.cli.docker_entry"]
CMD ["run", "qwen38-27b"]
