"""Creating, storing and using a calibration."""
