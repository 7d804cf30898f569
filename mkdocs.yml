site_name: downslope
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Use an optimizer: usage.md
      - Switch from another library: switching.md
      - Use a trainer: trainers.md
      - Load another tool's config: dialects.md
      - Choose an optimizer: choosing.md
      - Schedule the learning rate: schedules.md
      - Cookbook: cookbook.md
      - Reduce memory: memory.md
      - Free or offload gradients: gradients.md
      - Use GaLore and APOLLO: low-rank.md
      - Add EMA and other transforms: transforms.md
      - Monitor training: monitoring.md
      - Save and resume: checkpoints.md
      - Run on a GPU: gpu.md
      - Train on several GPUs: distributed.md
      - Add an algorithm: extending.md
  - Reference:
      - Recipes and the command line: recipes.md
      - Algorithms and options: algorithms.md
      - Python API: api.md
      - Performance: performance.md
  - Internals:
      - Architecture: architecture.md
      - Contributing: contributing.md
extra_css: [site.css]
use_directory_urls: false # So that the links work when the site is opened from disk.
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
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
