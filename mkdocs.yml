site_name: foveate
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - how-to/audit.md
      - how-to/load-model.md
      - how-to/your-defence.md
      - how-to/attack.md
      - how-to/certify.md
      - how-to/resume.md
      - how-to/distribute.md
      - how-to/train.md
      - how-to/export.md
      - how-to/gate.md
      - how-to/paper.md
      - how-to/custom-foveation.md
      - how-to/custom-attack.md
      - how-to/custom-source.md
  - Explanation:
      - explanation/protocol.md
      - explanation/gradients.md
      - explanation/attack-loop.md
      - explanation/certificates.md
      - explanation/crops-paper.md
      - explanation/texture-paper.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/data.md
      - reference/models.md
      - reference/foveations.md
      - reference/attacks.md
      - reference/runs.md
      - reference/formats.md
      - reference/limits.md
      - reference/benchmarks.md
      - reference/leaderboard.md
      - reference/certified-results.md
      - reference/paper-results.md
      - reference/development.md
