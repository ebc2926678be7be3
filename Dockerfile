# Three images: `--target router`, which has neither torch nor C++; `--target shard`; and by
# default all-in-one, which takes the place of TGI's.
FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/shardline/bin:$PATH HF_HOME=/data
RUN useradd --uid 1000 --create-home shardline && install -d -o shardline /data /run/shardline

FROM base AS source
ENV PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/shardline
WORKDIR /src
COPY . .

FROM source AS router-build
RUN pip install 'pip>=25.1'
RUN pip install --constraint constraints.txt --group router
RUN pip install --no-deps --config-settings wheel.cmake=false .

FROM source AS shard-build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
# Point this at PyTorch's CPU index to leave out several gigabytes of CUDA.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --constraint constraints.txt .

FROM base AS router
COPY --from=router-build /opt/shardline /opt/shardline
USER 1000
ENTRYPOINT ["shardline"]
CMD ["router"]

FROM base AS shard
# Triton compiles its launchers at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=shard-build /opt/shardline /opt/shardline
USER 1000
ENTRYPOINT ["shardline"]
CMD ["shard"]

# As root, like TGI's image: its users' model volumes belong to root.
FROM shard AS all-in-one
USER 0
RUN printf '#!/bin/sh\nexec shardline serve "$@"\n' > /usr/local/bin/text-generation-launcher \
    && chmod +x /usr/local/bin/text-generation-launcher
ENV PORT=80 SHARDLINE_FALLBACK_HOSTNAME=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 80 50051
ENTRYPOINT ["shardline", "serve"]
CMD ["--json-output"]
