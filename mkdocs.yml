site_name: npu-delegate
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
hooks: [docs/commands_hook.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false
            filters: ["!^_"]
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            show_submodules: false
            merge_init_into_class: true
            members_order: source
nav:
  - index.md
  - tutorial.md
  - How to:
      - fit.md
      - estimates.md
      - explain.md
      - compare.md
      - usage.md
      - testing.md
      - server.md
      - devices.md
      - extending.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - formats.md
      - Format details: reference/formats.md
      - operators.md
      - reference/profiles.md
      - reference/planning.md
      - reference/reports.md
      - reference/server.md
      - failures.md
  - Background:
      - architecture.md
      - numerics.md
      - figures.md
      - development.md
