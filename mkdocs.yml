site_name: exgrad
site_description: Exact per-example gradients and curvature for unmodified PyTorch models
# The site has the repository's layout, so that every link works in both.
docs_dir: .
site_dir: build/manual
use_directory_urls: false  # so that it opens from the disk, search included
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/CONTRIBUTING.md
  !/docs/
  !/benchmarks/
  /benchmarks/*
  !/benchmarks/README.md
  !/experiments/
  /experiments/*
  !/experiments/README.md
  !/assets/
  !/search/

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

plugins:
  - same-dir
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            extensions: [.ci/fence_examples.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # as GitHub makes anchors

nav:
  - Getting started: README.md
  - Guides:
      - docs/gradients.md
      - docs/models.md
      - docs/language-models.md
      - docs/curvature.md
      - docs/data.md
      - docs/optimizers.md
      - docs/least-squares.md
      - docs/sharpness.md
      - docs/cluster.md
      - docs/influence.md
      - docs/mislabels.md
      - docs/mislabel-review.md
      - docs/migrating.md
  - Results:
      - docs/benchmark.md
      - docs/experiments.md
      - docs/mislabel-measurements.md
  - Reference:
      - docs/api.md
  - Working on exgrad:
      - CONTRIBUTING.md
      - docs/architecture.md

not_in_nav: |
  /CHANGELOG.md
  /benchmarks/README.md
  /experiments/README.md
