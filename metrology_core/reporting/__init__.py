"""HTML reports and annotated photos."""
