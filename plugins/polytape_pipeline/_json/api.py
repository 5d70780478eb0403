"""The public names for JSON networks, which need pydantic."""

from polytape_pipeline._json.network import Network, load_network
from polytape_pipeline._json.patches import apply_patch
from polytape_pipeline._json.report import Issue, NetworkError, Report
from polytape_pipeline._json.saving import save_network
from polytape_pipeline._json.schema import network_schema
from polytape_pipeline._json.validation import validate

__all__ = [
    "Issue",
    "Network",
    "NetworkError",
    "Report",
    "apply_patch",
    "load_network",
    "network_schema",
    "save_network",
    "validate",
]
