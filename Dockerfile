# Two images: `--target router`, which has neither torch nor C++, and `--target shard`.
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
