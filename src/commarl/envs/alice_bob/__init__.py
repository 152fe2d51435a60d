"""AliceBob, in the multi-task form of the MCS paper."""
