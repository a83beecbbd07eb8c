"""Stacks made from a template, a stack per branch, and the steps that CI runs on one.

Each call blocks, and runs an event loop of its own.
"""
