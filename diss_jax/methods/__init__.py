"""The training methods, behind the `base.Method` protocol. `registry` selects one."""
