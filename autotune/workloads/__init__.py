"""Problems from text, files and models."""
