"""The router: text in, text out, and the owner of every request. Internal; never imports torch."""
