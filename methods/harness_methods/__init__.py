"""The built-in methods. The harness finds each one through its entry point."""
