"""The interfaces that method and dataset plugins implement."""
