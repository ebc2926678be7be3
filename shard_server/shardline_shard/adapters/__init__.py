"""Reads LoRAs, X-LoRAs and control vectors into the one form that the kernels apply."""
