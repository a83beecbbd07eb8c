name: muster-bootstrap
description: The role, state bucket, key and network that Muster's workflows use
runtime:
  name: python
  options:
    virtualenv: ../../.venv
