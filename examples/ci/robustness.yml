# A GitHub Actions workflow. The repository holds models/ (with labels.txt), images/, and two
# files made once:
#
#   saecli attack --model models --target bicycle --out robustness/delta.safetensors
#   saecli evaluate models --dataset images --delta robustness/delta.safetensors --json robustness/baseline.json
name: Robustness
on: pull_request

jobs:
  gate:
    runs-on: ubuntu-latest
    env:
      SAECLI_CACHE: ${{ github.workspace }}/.saecli-cache
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install saecli
        run: pip install "$SOURCE"
        env:
          SOURCE: ${{ vars.SAECLI_SOURCE }} # a wheel, or a git URL with a pinned commit
      - name: Keep the predictions of unchanged models
        uses: actions/cache@v4
        with:
          path: .saecli-cache
          key: saecli-${{ hashFiles('models/**') }}
          restore-keys: saecli-
      # The baseline guards the models that it knows, and --max-asr guards new ones too.
      - name: Gate
        run: >
          saecli evaluate models --dataset images --delta robustness/delta.safetensors
          --baseline robustness/baseline.json --tolerance 0.05 --max-asr 0.5
          --markdown summary.md --junit junit.xml --html report.html
      - name: Summary
        if: always() && hashFiles('summary.md') != ''
        run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: robustness
          path: |
            report.html
            junit.xml
