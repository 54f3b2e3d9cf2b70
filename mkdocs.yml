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
nav:
  - index.md
  - tutorial.md
  - How to:
      - fit.md
      - firmware.md
      - estimates.md
      - explain.md
      - compare.md
      - usage.md
      - testing.md
      - server.md
      - devices.md
      - drivers.md
      - extending.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/apps.md
      - formats.md
      - Format details: reference/formats.md
      - operators.md
      - reference/profiles.md
      - reference/planning.md
      - reference/fitting.md
      - reference/firmware.md
      - reference/reports.md
      - reference/server.md
      - reference/extensions.md
      - failures.md
  - Background:
      - architecture.md
      - numerics.md
      - figures.md
      - development.md
