"""Neural networks: agents, communication, critics, mixers and their layers."""
