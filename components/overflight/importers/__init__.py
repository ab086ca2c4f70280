"""Converting labelled imagery from other layouts and formats into a dataset."""
