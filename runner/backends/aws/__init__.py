"""A cluster on EC2."""
