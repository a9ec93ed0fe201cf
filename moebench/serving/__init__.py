"""Workloads, the streaming client and server launchers. All of it runs in the controller, without torch."""
