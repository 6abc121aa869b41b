"""ModelNet10-SO3 and its substitutes."""
