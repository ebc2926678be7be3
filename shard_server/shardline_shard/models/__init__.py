"""A family turns config.json into a list of blocks; the loader turns that into a decoder."""
