"""The AWS backend: look-ups and planning through boto3, and resources through Pulumi.

Only `components` imports Pulumi, so the runner can use the rest. `boot.sh` and `idle` run on a
node, from its user data.
"""
