"""One module for each model family. `models.registry` says what a module defines."""
