# `make site` renders a copy of nbs/ with these settings.
project:
  type: website
  output-dir: _site
  resources: [katex/, data/]

format:
  html:
    toc: true
    css: site.css
    code-overflow: wrap
    highlight-style: a11y
    grid: {body-width: 950px, sidebar-width: 240px, margin-width: 200px}
    # The default, MathJax, loads from another host.
    html-math-method: {method: katex, url: /katex/}

website:
  title: rst-nb
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - text: Start here
        href: index.ipynb
      - walkthrough.ipynb
      - glossary.md
      - section: Results
        contents:
          - results/verdicts.ipynb
          - results/misses.ipynb
          - guides/assumptions.md
          - results/modes.md
          - results/runs.ipynb
      - section: The paper
        contents:
          - paper/architecture.ipynb
          - paper/theory_checks.ipynb
          - paper/teacher_search.ipynb
          - paper/main_tables.ipynb
          - paper/stress_test.ipynb
          - paper/controls.ipynb
          - paper/block_toy.ipynb
          - paper/escape.ipynb
          - paper/appendices.ipynb
          - paper/small_experiments.ipynb
      - section: Beyond the paper
        contents:
          - paper/real_collapse.ipynb
          - paper/remedies.ipynb
          - paper/layers_and_time.ipynb
          - paper/guards.ipynb
      - section: Guides
        contents:
          - guides/own_loop.ipynb
          - guides/train.ipynb
          - guides/audit.ipynb
          - guides/healthy.ipynb
          - guides/guard.ipynb
          - guides/monitor.ipynb
          - guides/lightning.ipynb
          - guides/pythae.ipynb
          - guides/diffusers.ipynb
          - guides/scvi.ipynb
          - guides/accuracy.ipynb
          - guides/error_rates.ipynb
          - guides/batches.md
          - guides/speed.ipynb
      - section: Reference
        contents:
          - reference/index.md
          - reference/certificate.md
          - reference/teacher.md
          - reference/training.md
          - reference/audit.md
          - reference/guard.md
          - reference/monitor.md
          - reference/errors.md
          - guides/commands.ipynb
          - references.md
      - section: Source
        contents:
          - {section: Mathematics, contents: [library/0*]}
          - {section: Files and plots, contents: [library/1*]}
          - {section: Inputs, contents: [library/inputs/*]}
          - {section: Teachers, contents: [library/teacher/*]}
          - {section: Information, contents: [library/information/*]}
          - {section: Audit, contents: [library/audit/*]}
          - {section: Guards and monitor, contents: [library/guard/*, library/2*]}
          - {section: Training, contents: [library/training/*]}
          - {section: Data, contents: [library/training/data/*]}
          - {section: Models, contents: [library/training/models/*]}
          - {section: Methods, contents: [library/training/methods/*]}
          - {section: Runs, contents: [library/3*, library/runs/*]}
          - {section: Tables and claims, contents: [library/4*, library/paper/*]}
          - {section: The command's code, contents: [library/cli/*]}
