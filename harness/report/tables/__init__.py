"""Result tables, and their text formats."""
