site_name: defense-bench
# Pages are plain .html files, so the site also works from a folder, with no server.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # it would load a script from another host
  titles_only: true
extra_css: [site.css]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /repository/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - codehilite: {noclasses: true, guess_lang: false}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            members_order: source
            filters: ["!^_"]

nav:
  - README.md
  - Tutorial: [walkthrough.md, verdicts.md]
  - How to:
      - models.md
      - extending.md
      - api.md
      - figures.md
      - zero-shot.md
      - sharing.md
      - clusters.md
      - gpu.md
      - table3.md
      - paper.md
  - Reference:
      - glossary.md
      - commands.md
      - reference.md
      - flags.md
      - statistics.md
      - audit-limits.md
      - special-defences.md
      - methods.md
      - reuse.md
  - Measurements: [findings.md, performance.md, tested.md]
  - The project: [repository/CHANGELOG.md, repository/CONTRIBUTING.md, architecture.md]
