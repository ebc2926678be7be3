"""One decoder; each family is a short spec for it."""
