"""Mapping new photos and mosaics with a bundle."""
