"""What stacks per branch rest on.

program   a Pulumi program, run once: CI's role, state bucket, key and shared network
access    who may take that role, and what it may do
mark      how a stack's state says that it is a branch's
"""
