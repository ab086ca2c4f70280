"""Small synthetic datasets. They exercise the pipeline, and say nothing about accuracy."""
