"""Which adapters are served, and where their files come from. Only the shards parse them."""
