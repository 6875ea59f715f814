"""torch's own files."""
