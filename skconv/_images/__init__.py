"""One lazy view of any image input, with its metadata and its validation."""
