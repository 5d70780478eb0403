"""Networks of pipelines as JSON documents, in the format of gpu_pipeline."""
