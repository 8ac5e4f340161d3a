project:
  type: website
  output-dir: _site

format:
  html:
    toc: true

website:
  title: rst-nb
  sidebar:
    style: docked
    contents:
      - index.ipynb
      - section: The paper
        contents:
          - paper/theory_checks.ipynb
          - paper/teacher_search.ipynb
          - paper/main_tables.ipynb
          - paper/stress_test.ipynb
          - paper/controls.ipynb
          - paper/block_toy.ipynb
          - paper/escape.ipynb
          - paper/appendices.ipynb
          - paper/real_collapse.ipynb
      - section: Guides
        contents: guides/*
      - section: Library
        contents: library/*
