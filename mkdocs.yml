site_name: skconv
theme: readthedocs
exclude_docs: "*.py"
nav:
  - index.md
  - Walk-throughs:
      - tiles.md
      - labelling.md
      - maps.md
      - segmentation.md
      - ufldl.md
  - Reference:
      - command-line.md
      - reading.md
      - labels.md
      - inputs.md
      - parameters.md
      - head.md
      - large-data.md
      - gpu.md
      - plots.md
      - saving.md
      - onnx.md
      - api.md
  - Background:
      - method.md
      - performance.md
      - matlab.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
