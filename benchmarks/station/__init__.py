"""Benchmarks of photometric stereo and of a rendered stud inspection station."""
