"""The steps of `json_schema.normalize`."""
