# Destroys branch stacks that have expired, or whose branch is gone.
# Written by `muster init --github`.
name: Muster reap

on:
  schedule:
    - cron: "23 */3 * * *"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash
    working-directory: "."

jobs:
  reap:
    if: vars.MUSTER_ROLE_ARN != ''
    runs-on: ubuntu-latest
    permissions:
      contents: read
      id-token: write
    concurrency:
      group: reap-muster
      cancel-in-progress: false
    env:
      MUSTER_ROLE_ARN: ${{ vars.MUSTER_ROLE_ARN }}
      MUSTER_REGION: ${{ vars.MUSTER_REGION }}
      PULUMI_BACKEND_URL: ${{ vars.MUSTER_STATE_URL }}
    steps:
      # It keeps its read-only token, with which `reap` lists the branches.
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: pulumi/actions@v6
      - name: Install
        run: |
          bash "$GITHUB_WORKSPACE/.github/muster-install.sh"
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ env.MUSTER_ROLE_ARN }}
          aws-region: ${{ env.MUSTER_REGION }}
          role-duration-seconds: 25200
      - name: Reap
        run: exec muster reap --yes
