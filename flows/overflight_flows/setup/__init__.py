"""Workspace creation and dataset import."""
