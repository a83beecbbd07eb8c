config:
  aws:region: us-west-2
  # Bucket names are global, so choose your own.
  embedded:bucket: my-training-data
