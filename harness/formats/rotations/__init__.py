"""Readers for user-supplied rotation files. The entry points are in `reader`."""
