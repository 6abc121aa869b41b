"""Typed page objects, which hold everything that the templates show."""
