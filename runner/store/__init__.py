"""The stores of job records, logs and outputs, which outlive stacks, and vaults for secrets."""
