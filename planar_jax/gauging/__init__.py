"""Measuring parts: shapes fitted to their edges, plans with tolerances, and gauge studies."""
