"""The record schema, store, audit and metric specs. Nothing here imports torch."""
