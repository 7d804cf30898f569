site_name: downslope
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - index.md
  - Guides: [usage.md, switching.md, cookbook.md, choosing.md, transforms.md, trainers.md, memory.md, low-rank.md, gradients.md, monitoring.md, checkpoints.md, distributed.md, gpu.md]
  - Reference: [recipes.md, schedules.md, algorithms.md, dialects.md, api.md, performance.md]
  - Inside: [extending.md, architecture.md, contributing.md]
strict: true
validation: {anchors: warn, omitted_files: warn}
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
