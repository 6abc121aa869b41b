"""Grouping, aggregation and significance tests of records."""
