"""Networks of pipelines as JSON documents, in the format of the Dart package gpu_pipeline."""
