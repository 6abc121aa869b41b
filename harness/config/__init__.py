"""Settings, suites and jobs as validated plain data. Nothing here imports torch."""
