"""Jobs that train, evaluate and compare models of any method, and return their results."""
