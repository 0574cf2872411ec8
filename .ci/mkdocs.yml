site_name: jaxnorms
docs_dir: ../docs
site_dir: ../site
theme: readthedocs
nav:
  - index.md
  - migrating.md
  - numerics.md
  - layers.md
  - training.md
  - sparse.md
  - search.md
  - private.md
  - transforms.md
  - performance.md
  - gpu.md
  - architecture.md
  - api.md
  - changelog.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: false
