config:
  embedded:local: true
