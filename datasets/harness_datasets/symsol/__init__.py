"""SYMSOL I and II, official or rendered."""
