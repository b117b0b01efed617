"""Takes a log to MLflow or W&B, whose client runs in a process of its own, without torch.

In the run's process a client would hold the interpreter's lock, and could not be ended when its
server hangs. MLflow's would also draw from the global `random` at each retry.
"""
