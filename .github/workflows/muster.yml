# A cluster for each pull request. Written by `muster init --github`.
# Settings are repository variables. With no MUSTER_ROLE_ARN, and for forks, it runs on `local`.
name: Muster

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, closed]

permissions:
  contents: read

defaults:
  run:
    shell: bash
    working-directory: "."

env:
  MUSTER_BRANCH: ${{ github.head_ref }}
  MUSTER_PR_TITLE: ${{ github.event.pull_request.title }}
  MUSTER_PR_LABELS: ${{ toJSON(github.event.pull_request.labels.*.name) }}

jobs:
  aws:
    if: >-
      vars.MUSTER_ROLE_ARN != ''
      && github.event.pull_request.head.repo.full_name == github.repository
      && github.actor != 'dependabot[bot]'
      && github.event.pull_request.state == 'open'
      && (github.event.action != 'labeled' || github.event.label.name == vars.MUSTER_LABEL)
    runs-on: ubuntu-latest
    permissions: &cloud
      contents: read
      id-token: write
    # A run is never cancelled to make way for the next, which would find its stack half made.
    concurrency: &one-at-a-time
      group: muster-${{ github.head_ref }}
      cancel-in-progress: false
    env: &settings
      MUSTER_ROLE_ARN: ${{ vars.MUSTER_ROLE_ARN }}
      MUSTER_REGION: ${{ vars.MUSTER_REGION }}
      PULUMI_BACKEND_URL: ${{ vars.MUSTER_STATE_URL }}
      MUSTER_SECRETS_PROVIDER: ${{ vars.MUSTER_SECRETS_PROVIDER }}
      MUSTER_TEMPLATE: ${{ vars.MUSTER_TEMPLATE || 'dev' }}
      MUSTER_NETWORK: ${{ vars.MUSTER_NETWORK }}
      MUSTER_TTL: ${{ vars.MUSTER_TTL }}
      MUSTER_JOB: ${{ vars.MUSTER_JOB }}
      MUSTER_LABEL: ${{ vars.MUSTER_LABEL }}
      MUSTER_KEEP: ${{ vars.MUSTER_KEEP }}
    steps: &steps
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - &python
        uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - &pulumi
        uses: pulumi/actions@v6
      - &install
        name: Install
        run: |
          bash "$GITHUB_WORKSPACE/.github/muster-install.sh"
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
      - &credentials
        if: env.MUSTER_ROLE_ARN != ''
        uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ env.MUSTER_ROLE_ARN }}
          aws-region: ${{ env.MUSTER_REGION }}
          role-duration-seconds: 25200
      # `exec`, because a cancellation signals only the step's first process.
      - name: Plan
        run: exec muster ci plan
      - name: Up
        timeout-minutes: 45
        run: exec muster ci up
      - name: Launch
        timeout-minutes: 240
        run: exec muster ci launch
      - name: Down
        if: always()
        run: exec muster ci down
      - name: Report
        if: always()
        run: exec muster ci report
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: muster-logs-${{ runner.os }}-${{ github.run_attempt }}
          path: ${{ runner.temp }}/muster-run
          if-no-files-found: ignore

  local:
    if: >-
      (vars.MUSTER_ROLE_ARN == ''
      || github.event.pull_request.head.repo.full_name != github.repository
      || github.actor == 'dependabot[bot]')
      && github.event.pull_request.state == 'open'
      && github.event.action != 'labeled'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    env:
      MUSTER_ROLE_ARN: ""
      MUSTER_REGION: ""
      # The state, and the key in it, end with the runner.
      PULUMI_BACKEND_URL: file://~
      PULUMI_CONFIG_PASSPHRASE: local
      MUSTER_TEMPLATE: local
      MUSTER_JOB: ${{ vars.MUSTER_JOB }}
    steps: *steps

  close:
    if: >-
      vars.MUSTER_ROLE_ARN != ''
      && github.event.pull_request.head.repo.full_name == github.repository
      && github.actor != 'dependabot[bot]'
      && github.event.action == 'closed'
    runs-on: ubuntu-latest
    permissions: *cloud
    concurrency: *one-at-a-time
    env: *settings
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          persist-credentials: false
      - *python
      - *pulumi
      - *install
      - *credentials
      - name: Down
        run: exec muster down --branch="$MUSTER_BRANCH" --force
