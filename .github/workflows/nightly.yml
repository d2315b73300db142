name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      rebaseline:
        description: Take tonight's accepted results as the new baselines
        type: boolean
        default: false

permissions:
  contents: read

concurrency: nightly

env:
  FOLDER: outputs/nightly/default

jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache/restore@v4
        with:
          path: ${{ env.FOLDER }}/history.jsonl
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-
      - run: make nightly ARGS="rebaseline=$REBASELINE"
        env:
          REBASELINE: ${{ inputs.rebaseline || false }}
      - if: always()
        uses: actions/cache/save@v4
        with:
          path: ${{ env.FOLDER }}/history.jsonl
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        run: cat "$FOLDER/summary.md" >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly
          path: |
            ${{ env.FOLDER }}/*.*
            ${{ env.FOLDER }}/runs/*/job.log
            ${{ env.FOLDER }}/runs/*/report/
