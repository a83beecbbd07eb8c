name: muster
description: A short-lived EC2 training cluster
main: infra/
runtime:
  name: python
  options:
    virtualenv: .venv
