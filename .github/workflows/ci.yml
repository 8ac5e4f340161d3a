name: Tests and site

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.15"}
      - run: make test test-slow test-gpu DEVICE=cpu

  site:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.15"}
      - uses: actions/setup-node@v4
        with: {node-version: "26"}
      - uses: quarto-dev/quarto-actions/setup@v2
        with: {version: 1.9.38}
      - run: make test-lab test-site
      - uses: actions/upload-artifact@v4
        with: {name: site, path: _site}
