"""The shard's process: its gRPC service, and its session with a router."""
