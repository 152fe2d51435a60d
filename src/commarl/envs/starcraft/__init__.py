"""StarCraft II, through the unmodified SMAC and SMACv2 clients."""
