"""The version of the stored file formats."""

FORMAT_VERSION = 1
"""Written into every record and tensor file, so that a reader can reject a newer format."""
