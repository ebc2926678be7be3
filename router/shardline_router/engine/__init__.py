"""What the APIs call: admits a request, tokenizes it and starts its generations."""
