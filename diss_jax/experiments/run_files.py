"""The names of a finished run's files, beside its model."""

METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
