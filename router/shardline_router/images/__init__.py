"""Turns the images of a chat into tiles for the vision tower, and tokens that stand for them."""
