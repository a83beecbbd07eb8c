# Two GPU nodes with EFA. Every key is in docs/configuration.md.
config:
  aws:region: us-west-2
  muster:ttl: 8h
  muster:pools:
    gpu:
      instance_type: g6.8xlarge
      nodes: 2
