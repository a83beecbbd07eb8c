"""Config, plan and the outputs contract, as plain data. Nothing here imports Pulumi."""
