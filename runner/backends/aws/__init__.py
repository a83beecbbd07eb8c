"""The AWS backend: a stack's nodes on EC2, and their making and removal."""
