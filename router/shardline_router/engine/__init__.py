"""What the APIs call: admits a call, processes its inputs and starts its generations."""
