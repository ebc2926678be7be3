"""`shardline batch`: answers a file of requests in OpenAI's batch format."""
