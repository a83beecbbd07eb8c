"""Where job records, logs and outputs live, beyond the life of any stack."""
