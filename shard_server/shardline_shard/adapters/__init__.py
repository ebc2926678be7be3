"""LoRA, X-LoRA and control vectors: from their files to the device, and into each step."""
