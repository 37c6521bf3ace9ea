"""Devices, processes, threads, signals and memory."""
