"""Which adapters are served, and where their files come from. The shards read the files."""
