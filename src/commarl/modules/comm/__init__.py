"""The communication channel, its impairments, and the modules that gate and aggregate messages."""
