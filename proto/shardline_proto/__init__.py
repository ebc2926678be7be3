"""Generated gRPC code. `generation_pb2` and `generation_pb2_grpc` are public; the rest is not."""
