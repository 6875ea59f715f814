"""Code for one library."""
