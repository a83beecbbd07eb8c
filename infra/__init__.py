"""The Pulumi side of Muster: stack config in, machines and stack outputs out."""
