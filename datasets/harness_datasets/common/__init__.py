"""Code that several dataset families share."""
