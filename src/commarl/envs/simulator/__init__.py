"""The built-in simulator of SMAC's and SMACv2's battles."""
