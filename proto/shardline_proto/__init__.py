"""Generated gRPC code, and the few helpers that the router and the shards share.

`generation_pb2` and `generation_pb2_grpc` are public; the rest is internal.
"""
