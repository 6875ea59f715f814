"""The private names of other libraries."""
