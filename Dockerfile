# This file builds three images: `--target router`, which has neither torch nor the C++ kernels;
# `--target shard`; and by default all-in-one, a replacement for TGI's image.

# Any image with apt and Python 3.11 to 3.13, including its venv module and headers.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/shardline/bin:$PATH HF_HOME=/data PIP_NO_CACHE_DIR=1 \
    SHARDLINE_WEIGHT_CACHE_DIR=/data/weights
RUN useradd --uid 1000 --create-home shardline \
    && install -d -o shardline /data /run/shardline \
    && python3 -m venv /opt/shardline

# Each stage copies only the files that it reads. A change to the Python source therefore
# reinstalls no dependency and recompiles no kernel.
FROM base AS python-build
WORKDIR /src
COPY . .
RUN PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt \
    pip install --no-deps --prefix=/out --config-settings wheel.cmake=false .

FROM base AS kernel-build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
WORKDIR /src
COPY CMakeLists.txt constraints.txt pyproject.toml ./
COPY shard_server/csrc shard_server/csrc
# The package's metadata names these files and folders, but the kernels need nothing in them.
RUN touch LICENSE README.md \
    && mkdir -p shardline proto/shardline_proto router/shardline_router shard_server/shardline_shard \
    && PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt \
    CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) pip install --no-deps --prefix=/out .

FROM base AS router
COPY constraints.txt pyproject.toml /src/
COPY scripts/dependencies.py /src/scripts/
RUN python /src/scripts/dependencies.py router
COPY --from=python-build /out /opt/shardline
USER 1000
ENTRYPOINT ["shardline"]
CMD ["router"]

FROM base AS shard
# Triton compiles its launchers at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY constraints.txt pyproject.toml /src/
COPY scripts/dependencies.py /src/scripts/
# TORCH_BUILD=cpu leaves out several gigabytes of CUDA; see docs/deployment.md.
ARG TORCH_BUILD=cuda
ARG TORCH_CPU_INDEX
ARG PIP_EXTRA_INDEX_URL
RUN python /src/scripts/dependencies.py serve --torch="$TORCH_BUILD"
COPY --from=kernel-build /out /opt/shardline
COPY --from=python-build /out /opt/shardline
# Compiled kernels go on the model volume, so that only the first start has to compile them.
ENV TRITON_CACHE_DIR=/data/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
ENTRYPOINT ["shardline"]
CMD ["shard"]

# Runs as root, like TGI's image, because model volumes that TGI wrote belong to root.
FROM shard AS all-in-one
USER 0
RUN printf '#!/bin/sh\nexec shardline serve "$@"\n' > /usr/local/bin/text-generation-launcher \
    && chmod +x /usr/local/bin/text-generation-launcher
ENV PORT=80 SHARDLINE_FALLBACK_HOSTNAME=0.0.0.0
EXPOSE 80 50051
ENTRYPOINT ["shardline", "serve"]
CMD ["--json-output"]
