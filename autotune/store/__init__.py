"""Winners and trials on disk, and their export and import."""
