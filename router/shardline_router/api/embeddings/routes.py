"""The handlers of the embedding, reranking and classifying routes."""

from typing import Any

from shardline_router.api.http.endpoint import Operation
from shardline_router.api.options import ApiOptions


class EmbeddingRoutes:
    def __init__(self, models: Any, options: ApiOptions) -> None:
        self._models = models

    def operations(self) -> list[Operation]:
        return []
