site_name: eigengossip
site_description: Plan, simulate and run decentralized training.
site_dir: build/site
use_directory_urls: false  # so that the built site also opens from a folder
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/
extra_css: [site.css]

theme:
  name: material
  font: false
  icon: {logo: material/graph-outline}
  palette: {primary: blue grey}
  features: [content.code.copy, navigation.footer, navigation.indexes]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/compare-topologies.md
      - tutorials/own-algorithm.md
      - tutorials/train-across-sites.md
  - How to:
      - how-to/plan.md
      - how-to/replace-ddp.md
      - how-to/frameworks.md
      - how-to/connect-sites.md
      - how-to/survive.md
      - how-to/language-models.md
      - how-to/own-parts.md
      - how-to/tune.md
      - how-to/sweeps.md
  - Background:
      - explanation/noise-gain.md
      - explanation/loss-gap.md
      - explanation/paper.md
      - explanation/proofs.md
      - explanation/training-results.md
      - explanation/benchmarks.md
      - explanation/architecture.md
      - explanation/protocol.md
  - Reference:
      - reference.md
      - reference/topologies.md
      - reference/networks.md
      - reference/links.md
      - reference/data.md
      - reference/simulation.md
      - reference/algorithms.md
      - reference/experiments.md
      - reference/pytorch.md
      - reference/theory.md
      - reference/design.md
      - reference/planning.md
      - reference/training.md
      - reference/sites.md
      - reference/memory.md
      - reference/faults.md
      - reference/operation.md
      - reference/checks.md
      - reference/formats.md
  - API:
      - api/index.md
      - api/topologies.md
      - api/simulation.md
      - api/algorithms.md
      - api/design.md
      - api/planning.md
      - api/torch.md
  - glossary.md
