"""Muster's Pulumi side, which turns a stack's config into machines and stack outputs."""
