# Untried: actionlint accepts this workflow, but it has never run on GitHub.
name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    steps:
      - name: Install Git, and what fetches micromamba
        run: apt-get update && apt-get install -y bzip2 ca-certificates curl git python3 python3-pip zstd
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Install the CUDA Toolkit
        run: |
          curl -fsSLO https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i cuda-keyring_1.1-1_all.deb
          rm cuda-keyring_1.1-1_all.deb
          apt-get update
          apt-get install -y cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-cuobjdump-13-0 cuda-documentation-13-0 libcublas-dev-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - name: Run the checks, which build the wheel and the site
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
