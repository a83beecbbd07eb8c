name: embedded
description: A Pulumi program of its own, with a Muster cluster as one of its parts
runtime: python
