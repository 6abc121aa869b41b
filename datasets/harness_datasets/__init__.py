"""The built-in datasets. The harness discovers each through its entry point."""
