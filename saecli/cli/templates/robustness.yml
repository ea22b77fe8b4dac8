# Runs saecli audit with the settings in saecli.toml.
name: Robustness

on:
  pull_request:
  # A pull request sees only its own caches and its base branch's, so that branch must run too.
  push:
    branches: [<branch>]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      # Where pip finds saecli: a wheel, or a git URL with a pinned commit.
      SAECLI_SOURCE: <source>
      SAECLI_CACHE: ${{ github.workspace }}/.saecli-cache
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true # otherwise a model that is kept in Git LFS is only a pointer
      - uses: actions/setup-python@v6
        id: python
        with:
          python-version: "3.11"

      - name: Keep the installation
        id: installation
        uses: actions/cache/restore@v6
        with:
          path: .venv
          key: venv-${{ steps.python.outputs.python-version }}-${{ env.SAECLI_SOURCE }}
      # torch's CPU wheels spare several gigabytes of CUDA libraries.
      - name: Install saecli
        if: steps.installation.outputs.cache-hit != 'true'
        run: |
          python -m venv .venv
          .venv/bin/pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
          .venv/bin/pip install "${SAECLI_SOURCE:?Set it at the top of this workflow}"
      # Saved at once, since actions/cache saves nothing when the gate fails.
      - uses: actions/cache/save@v6
        if: steps.installation.outputs.cache-hit != 'true'
        with:
          path: .venv
          key: ${{ steps.installation.outputs.cache-primary-key }}
      - run: echo "$PWD/.venv/bin" >> "$GITHUB_PATH"

      # If your models or images aren't in git, fetch them here, to the paths in saecli.toml. A pull
      # request from a fork gets no secrets, so it can only fetch what is public.
      # - name: Fetch the models and the images
      #   run: dvc pull

      - name: Keep the attacks, and the predictions of unchanged models
        id: work
        uses: actions/cache/restore@v6
        with:
          path: |
            .saecli-cache
            sae-audit
          # A saved cache can't be replaced, so each run has its own key.
          key: saecli-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: saecli-

      # It stops before the job's own limit, so that its work is saved for the next run.
      - name: Audit
        run: >
          saecli audit --fail-fast --time-limit 90m
          --markdown audit.md --junit audit.xml --html audit.html

      - uses: actions/cache/save@v6
        if: always() && steps.work.outcome == 'success'
        with:
          path: |
            .saecli-cache
            sae-audit
          key: ${{ steps.work.outputs.cache-primary-key }}

      - name: Summary
        if: always()
        run: test ! -e audit.md || cat audit.md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: robustness
          path: |
            audit.html
            audit.xml
