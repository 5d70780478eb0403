"""Loads a JSON network into linked pipelines."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import polytape as pt
from polytape_pipeline import _parameters, _wiring
from polytape_pipeline._asset import AccessPolicy
from polytape_pipeline._asset_manager import AssetManager
from polytape_pipeline._errors import check_names
from polytape_pipeline._json import patches, schema
from polytape_pipeline._json.asset_sources import build_asset
from polytape_pipeline._json.building import build_stage
from polytape_pipeline._json.mermaid import mermaid
from polytape_pipeline._json.reading import Document, document_name
from polytape_pipeline._json.report import NetworkError, Report
from polytape_pipeline._json.saving import save_network
from polytape_pipeline._json.validation import autorun_order, parse_valid, resolve_connections
from polytape_pipeline._pipeline import Pipeline, resolve_assets, resolve_engine, start_all
from polytape_pipeline._queue import Queue

log = logging.getLogger("polytape")

FilePath = str | os.PathLike[str]


class _Environment(NamedTuple):
    """Everything that a network is built from, apart from its document."""

    folder: Path
    access: AccessPolicy
    assets: AssetManager
    options: Mapping[str, Any]


class Network:
    """The pipelines of a JSON network, as returned by `load_network`.

    It is a context manager that closes its pipelines on exit.

    Attributes:
        pipelines: The pipelines by id.
        assets: The `AssetManager` that they share.
        report: The validation report. If it has errors, running a pipeline raises them.
    """

    def __init__(self, document: Document, environment: _Environment) -> None:
        self._network, self.report = parse_valid(document)
        self._environment, self.assets = environment, environment.assets
        assets = [
            build_asset(x, environment.folder, environment.access) for x in self._network.assets
        ]
        pipelines = {x.id: self._pipeline(x) for x in self._network.pipelines}
        make_error = functools.partial(
            NetworkError, document_name(document, "the network"), self.report
        )
        for pipeline in pipelines.values():
            pipeline._preloaded = assets
            if not self.report.ok:
                pipeline._make_network_error = make_error
        for link in self._network.inter_pipeline_links:
            # The links are already validated as a whole, so skip the checks of `Pipeline.link`.
            source, target = pipelines[link.from_pipeline], pipelines[link.to_pipeline]
            source._link(target, link.from_output, link.to_input, autorun=link.autorun)
        self.assets._declare(assets)
        self.pipelines: Mapping[str, Pipeline] = MappingProxyType(pipelines)
        self._order = [pipelines[id] for id in autorun_order(self._network)]

    @property
    def document(self) -> dict[str, Any]:
        """A copy of the document in its saved form. Live parameter changes do not affect it."""
        return self._network.saved()

    def save(self, path: FilePath) -> None:
        """Write `document` to a file, as `save_network` does."""
        save_network(self.document, path)

    def mermaid(self) -> str:
        """Return the network's graph as a Mermaid flowchart."""
        return mermaid(self._network)

    def patch(self, patch: Document) -> bool:
        """Apply a patch of `set_param` ops to the live stages, atomically.

        This does not change `document`. See `apply_patch` for the format.

        Returns:
            True if the patch was applied. Otherwise nothing changes, and a warning is logged.
        """
        try:
            changes = patches.parse(patch, schema.Patch)
            stages = patches.lookup(
                self.pipelines, changes.pipeline_id, "pipeline", "pipeline_id"
            ).stages
            found = []
            for k, op in enumerate(changes.ops):
                if not isinstance(op, schema.SetParam):
                    patches.reject(
                        f"ops[{k}].op",
                        f"{op.op} cannot be applied to a live network: use rebuilt()",
                    )
                stage = patches.lookup(stages, op.stage_id, "stage", f"ops[{k}].stage_id")
                found.append((stage.parameters, op.name, op.value))
            _parameters.change(found)
        except pt.PolytapeError as error:
            log.warning("the patch was not applied: %s", error)
            return False
        return True

    def rebuilt(self, patch: Document) -> Network:
        """Return a new network built from the patched document, sharing this one's assets.

        This network is unaffected. See `apply_patch` for the format.

        Raises:
            NetworkError: If the patch or the patched document is invalid.
        """
        return Network(patches.apply_patch(self.document, patch), self._environment)

    def start(self) -> Self:
        """Start all pipelines, autorun targets first. If one fails, none is left running."""
        start_all(reversed(self._order))
        return self

    def stop(self, *, drain: bool = True) -> None:
        """Stop all pipelines, each after the sources of its autorun links."""
        with ExitStack() as stack:
            for pipeline in reversed(self._order):
                stack.callback(pipeline.stop, drain=drain)

    def close(self, *, drain: bool = True) -> None:
        """Close all pipelines, in the order of `stop`."""
        with ExitStack() as stack:
            for pipeline in reversed(self._order):
                stack.callback(pipeline.close, drain=drain)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.close(drain=kind is None)

    def __repr__(self) -> str:
        return f"<Network: {', '.join(self.pipelines)}>"

    def _pipeline(self, config: schema.Pipeline) -> Pipeline:
        options = {
            "queue": Queue(**(config.queue or schema.Queue()).saved()),
            "benchmark": config.enable_benchmarking,
            "debug": config.debug_enabled,
            **self._environment.options,
        }
        pipeline = Pipeline(
            config.id, [build_stage(x) for x in config.stages], assets=self.assets, **options
        )
        pipeline._connections = _wiring.Connections(
            resolve_connections(config, "", Report()).connections
        )
        return pipeline


def load_network(
    document: Document,
    *,
    device: pt.Engine | str | None = None,
    assets: AssetManager | None = None,
    allow_folders: FilePath | Iterable[FilePath] = (),
    allow_hosts: str | Iterable[str] = (),
    **options: Any,
) -> Network:
    """Validate a JSON network and build its pipelines.

    Validation issues are logged. `network_schema` describes every key of the format.

    Args:
        document: A dict, or the path of a file in UTF-8, UTF-16 or UTF-32, with or without a
            byte-order mark.
        device: An engine or a device name, by default the current engine.
        assets: An `AssetManager` to share, by default a new one.
        allow_folders: More folders that file assets may come from. By default they must be in the
            network file's folder, even after following symlinks. A dict has no such folder, and its
            relative paths start from the working directory.
        allow_hosts: The hosts that URL assets and their redirects may come from.
        **options: Passed to each `Pipeline`.

    Raises:
        NetworkError: If the network has an error that prevents loading. See `validate`.

    Example:
        >>> from polytape_pipeline import load_network
        >>> operation = {"op_kind": "tensor_op", "operation": "abs"}
        >>> stage = {"stage_id": "s", "stage_kind": "DynamicStage", "operations": [operation]}
        >>> pipeline = {"id": "p", "stages": [stage], "connections": []}
        >>> with load_network({"schema_version": 1, "pipelines": [pipeline]}) as network:
        ...     network.pipelines["p"].run_once([-1.0]).numpy().tolist()
        [1.0]
    """
    is_file = isinstance(document, str | os.PathLike)
    folder = Path(document).absolute().parent if is_file else Path.cwd()  # type: ignore[arg-type]
    allowed = [allow_folders] if isinstance(allow_folders, str | os.PathLike) else allow_folders
    folders = [folder] if is_file else []
    access = AccessPolicy(
        [Path(x).resolve() for x in (*folders, *(allowed or ()))],
        {host.lower() for host in check_names(allow_hosts or (), "a host")},
    )
    options["device"] = resolve_engine(device)
    network = Network(document, _Environment(folder, access, resolve_assets(assets), options))
    for issue in (*network.report.errors, *network.report.warnings):
        log.warning("%s at %s: %s", issue.code, issue.path, issue.message)
    return network
