"""What a job's processes start in: its code, its setup, its variables and its container."""
