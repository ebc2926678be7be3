"""The input and output of `shardline quantize`. GPTQ itself is in `shardline_shard`."""
