"""Tables, plots and HTML pages from records. Nothing here reads weights or imports torch."""
