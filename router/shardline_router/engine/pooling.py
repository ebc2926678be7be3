"""Runs the calls of a model that pools: embedding, reranking and classifying."""

from shardline_router.core.pooling import (
    Classification,
    ClassifyRequest,
    Embeddings,
    EmbedRequest,
    Ranking,
    RerankRequest,
)
from shardline_router.engine.engine import Engine
from shardline_router.telemetry.calls import Call


async def embed(engine: Engine, call: Call, request: EmbedRequest) -> Embeddings:
    """Admits, checks and runs the call, or raises `RequestError`. Cancelling it stops its work."""
    raise NotImplementedError


async def rerank(engine: Engine, call: Call, request: RerankRequest) -> Ranking:
    raise NotImplementedError


async def classify(engine: Engine, call: Call, request: ClassifyRequest) -> Classification:
    raise NotImplementedError
