site_name: somscape
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Tutorials:
      - Cytometry: cytometry.md
      - Cleaning files: quality-control.md
      - Tables and embeddings: atlas.md
      - Naming rows: naming.md
      - Comparing groups: compare.md
      - Novel rows: novelty.md
      - Batch effects: batches.md
      - Streams: streams.md
      - The explorer: explorer.md
      - From other tools: migration.md
  - Input and output:
      - Files and limits: files.md
      - FCS: fcs.md
      - Gates: gates.md
      - Columns and transforms: preprocessing.md
      - The results folder: results.md
  - Building blocks:
      - Landmarks: landmarks.md
      - Kernel centroids: kernel-centroid.md
  - Scale:
      - Large data and Dask: scale.md
      - GPU: gpu.md
  - Evidence:
      - Methods: methods.md
      - Quality: quality.md
      - Benchmarks: benchmarks.md
  - Reference:
      - Commands: commands.md
      - Python: api.md
      - Architecture: architecture.md
