"""Batch jobs that measure many photos and write a table and overlays."""
