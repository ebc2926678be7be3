"""One reply in progress: its tokens, and the events made from them."""
