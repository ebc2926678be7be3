"""Each API only translates to and from `Request` and `Event`."""
