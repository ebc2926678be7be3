"""The shard server: weights, KV pages and sampling on one device. Internal."""
