"""A GPU that is not there: tensors stay on the CPU, and the ledger knows which would be on the card."""
