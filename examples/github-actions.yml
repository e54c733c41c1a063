# Copy this to .github/workflows/ in a project that lists tapein in requirements.txt.
name: Simulated time
on: pull_request
permissions:
  contents: read

jobs:
  guard:
    runs-on: ubuntu-latest
    env:
      BENCH: benches/my_kernel.py
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt pytest
      - name: Check values, findings and baselines
        run: pytest --ignore base
      - name: Compare with the base branch
        if: ${{ !cancelled() }}
        shell: bash  # with pipefail, so that tee does not hide a failure
        run: |
          test -e "base/$BENCH" || exit 0  # a new bench has nothing to compare with
          (cd base && tapein run "$BENCH" --json > ../old.json) || test -s old.json
          tapein run "$BENCH" --verify-data --json > new.json || test -s new.json
          tapein diff old.json new.json --fail-above 2% --markdown | tee -a "$GITHUB_STEP_SUMMARY"
