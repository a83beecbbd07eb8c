"""The AWS backend.

Without Pulumi, for the runner as much as for the program:

    account     a boto3 session that turns failures into one message
    prepare     look up, then plan: what `plan` prints and `pulumi up` applies
    state       what a cluster holds in SSM, and has running
    published   what the stack's own machines read from SSM
    schedules   the deadline's calls, and the handles for `extend` and `allow`

On a node, from user data: `boot.sh`, and `idle`, which removes the node once it is idle.

With Pulumi: `components`, one ComponentResource per concern, and `components.cluster` for all.
"""
