site_name: Polytape
strict: true
# The built site opens from disk, without a server.
use_directory_urls: false
hooks: [tools/pages.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - autorefs:
      link_titles: false
  - mkdocstrings:
      handlers:
        python:
          paths: [core, backends, plugins]
          options:
            extensions: [tools/reference.py]
            filters: public
            docstring_style: google
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
            line_length: 88

nav:
  - index.md
  - Tensors: [concepts.md, tensors.md, functions.md, jit.md, dynamic.md, devices.md, gpus.md, handoff.md, cli.md]
  - Training: [training.md, layers.md, functional.md, checkpoints.md, mpi.md]
  - Models: [models.md, quantization.md, onnx.md, ray.md, commands.md]
  - Shaders and media: [shaders.md, media.md, pipelines.md, stages.md, networks.md]
  - Speed and limits: [profiling.md, performance.md, limits.md, support.md]
  - Extending:
      - writing-an-op.md
      - writing-a-backend.md
      - plugins.md
      - conformance.md
      - tape.md
      - architecture.md
      - contributing.md
  - API reference:
      - reference/index.md
      - reference/polytape.md
      - reference/polytape.console.md
      - reference/polytape.fft.md
      - reference/polytape.kernel.md
      - reference/polytape.nn.md
      - reference/polytape.nn.functional.md
      - reference/polytape.nn.init.md
      - reference/polytape.nn.utils.md
      - reference/polytape.op.md
      - reference/polytape.optim.md
      - reference/polytape.optim.lr_scheduler.md
      - reference/polytape.plugin.md
      - reference/polytape.random.md
      - reference/polytape.raw.md
      - reference/polytape_commands.md
      - reference/polytape_cuda.md
      - reference/polytape_distributed.md
      - reference/polytape_distributed.mpi.md
      - reference/polytape_media.md
      - reference/polytape_models.md
      - reference/polytape_models.digits.md
      - reference/polytape_onnx.md
      - reference/polytape_onnx.backend.md
      - reference/polytape_opencl.md
      - reference/polytape_pipeline.md
      - reference/polytape_webgpu.md
      - reference/polytape_webgpu.reflection.md
      - reference/opcodes.md
  - changelog.md
