"""Benchmarks of the precise method."""
