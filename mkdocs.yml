site_name: Stoker
site_dir: build/site
use_directory_urls: false # So that it also opens from a folder.
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another host.
  navigation_depth: 3
extra_css: [highlight.css]
hooks: [docs/hooks.py]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            extensions: [docs/docstrings.py]
            members: [] # A page lists those that are public.
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/fine-tuning.md
      - guides/mixed-precision.md
      - guides/schedules.md
      - guides/resuming.md
      - guides/resume-warnings.md
      - guides/s3.md
      - guides/multi-gpu.md
      - guides/sweeps.md
      - guides/profiling.md
      - guides/notebooks.md
      - guides/gans.md
      - guides/sequences.md
      - guides/solvers.md
      - guides/extending.md
  - Moving from:
      - Lightning: migrating/lightning.md
      - Hugging Face's Trainer: migrating/transformers.md
      - Ignite: migrating/ignite.md
      - Chainer: migrating/chainer.md
  - Reference:
      - reference.md
      - handlers.md
      - reports.md
      - training.md
      - supervised.md
      - extensions.md
      - checkpoints.md
      - resuming.md
      - changes.md
      - storage.md
      - distributed.md
      - sinks.md
      - sweeps.md
      - trackers.md
      - sequences.md
      - solvers.md
      - format.md
  - Project:
      - benchmarks.md
      - upgrading.md
      - contributing.md
