"""The settings of the HTTP and gRPC ports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class ApiOptions:
    hostname: str
    port: int
    grpc_port: int
    key: bytes = field(repr=False)  # of --api-key, or empty
    admin_key: bytes = field(repr=False)  # empty if there is no admin API
    tls: tuple[Path, Path] | None  # certificate and key
    cors_origins: Sequence[str]
    max_request_bytes: int
    max_connections: int  # on each port
    idle_seconds: float
    response_store_bytes: int
    prefill_logprobs: bool  # whether TGI's `decoder_input_details` returns the prompt's logprobs
    keys_file: Path | None = None

    @property
    def requires_key(self) -> bool:
        return bool(self.key or self.keys_file)
