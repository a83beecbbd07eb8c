# Two GPU nodes with EFA. Every key is in docs/configuration.md.
config:
  aws:region: us-west-2
  muster:ttl: 8h
  muster:pools:
    gpu:
      instance_type: g6.8xlarge
      nodes: 2
      idle_timeout: 30m  # an idle node leaves, and `launch` brings it back
