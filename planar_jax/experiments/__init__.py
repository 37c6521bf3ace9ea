"""The paper's experiment, compared with geometric baselines, and the demonstration files."""
