"""A loaded network."""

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
from polytape_pipeline._asset import Access
from polytape_pipeline._assets import AssetManager
from polytape_pipeline._errors import names_of
from polytape_pipeline._json import patches, schema
from polytape_pipeline._json.building import stage_of
from polytape_pipeline._json.mermaid import mermaid
from polytape_pipeline._json.reading import Document, name_of
from polytape_pipeline._json.report import NetworkError, Report
from polytape_pipeline._json.saving import save_network
from polytape_pipeline._json.sources import asset_of
from polytape_pipeline._json.validation import autorun_order, valid, wired
from polytape_pipeline._pipeline import Pipeline, engine_of, manager_of, start_all
from polytape_pipeline._queue import Queue

log = logging.getLogger("polytape")

FilePath = str | os.PathLike[str]


class _Setting(NamedTuple):
    """All that a network is built from but its document."""

    folder: Path
    access: Access
    assets: AssetManager
    options: Mapping[str, Any]


class Network:
    """What `load_network` gives.

    It has its `pipelines` by id, the `assets` that they share, and its validation `report`.
    If that has errors, its pipelines raise them when they are run.
    """

    def __init__(self, document: Document, setting: _Setting) -> None:
        self._network, self.report = valid(document)
        self._setting, self.assets = setting, setting.assets
        assets = [asset_of(x, setting.folder, setting.access) for x in self._network.assets]
        pipelines = {x.id: self._pipeline(x) for x in self._network.pipelines}
        refusal = functools.partial(NetworkError, name_of(document, "the network"), self.report)
        for pipeline in pipelines.values():
            pipeline._preloaded = assets
            if not self.report.ok:
                pipeline._refusal = refusal
        for link in self._network.inter_pipeline_links:
            # Validation has checked them all at once, which `Pipeline.link` would do for each.
            source, target = pipelines[link.from_pipeline], pipelines[link.to_pipeline]
            source._link(target, link.from_output, link.to_input, autorun=link.autorun)
        self.assets._declare(assets)
        self.pipelines: Mapping[str, Pipeline] = MappingProxyType(pipelines)
        self._order = [pipelines[id] for id in autorun_order(self._network)]

    @property
    def document(self) -> dict[str, Any]:
        """A copy, as it is saved. Parameters have the values that it was loaded with."""
        return self._network.saved()

    def save(self, path: FilePath) -> None:
        """Write its `document`."""
        save_network(self.document, path)

    def mermaid(self) -> str:
        """Its graph as a Mermaid flowchart."""
        return mermaid(self._network)

    def patch(self, patch: Document) -> bool:
        """Apply `set_param` ops to the live stages: all, or none with a warning and False."""
        try:
            changes = patches.parsed(patch, schema.Patch)
            stages = patches.named(
                self.pipelines, changes.pipeline_id, "pipeline", "pipeline_id"
            ).stages
            found = []
            for k, op in enumerate(changes.ops):
                if not isinstance(op, schema.SetParam):
                    patches.refuse(f"ops[{k}].op", f"{op.op} cannot be applied live: see rebuilt")
                stage = patches.named(stages, op.stage_id, "stage", f"ops[{k}].stage_id")
                found.append((stage.parameters, op.name, op.value))
            _parameters.change(found)
        except pt.PolytapeError as error:
            log.warning("a patch is not applied: %s", error)
            return False
        return True

    def rebuilt(self, patch: Document) -> Network:
        """A new network of the patched document, with the same assets. This one goes on."""
        return Network(patches.apply_patch(self.document, patch), self._setting)

    def start(self) -> Self:
        """Start all pipelines, each before those whose links run it. After an error none runs."""
        start_all(reversed(self._order))
        return self

    def stop(self, *, drain: bool = True) -> None:
        """Stop all pipelines, each after those whose links run it."""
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

    def _pipeline(self, given: schema.Pipeline) -> Pipeline:
        options = {
            "queue": Queue(**(given.queue or schema.Queue()).saved()),
            "benchmark": given.enable_benchmarking,
            "debug": given.debug_enabled,
            **self._setting.options,
        }
        pipeline = Pipeline(
            given.id, [stage_of(x) for x in given.stages], assets=self.assets, **options
        )
        pipeline._connections = _wiring.Connections(wired(given, "", Report()).connections)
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
    """Validate the network in a file or a dict, and build it. The options go to each `Pipeline`.

    Its assets can be files in its own folder and in `allow_folders`, and addresses on the hosts in
    `allow_hosts`. A dict has no folder of its own, and its paths start from the current one.
    """
    is_file = isinstance(document, str | os.PathLike)
    folder = Path(document).absolute().parent if is_file else Path.cwd()  # type: ignore[arg-type]
    allowed = [allow_folders] if isinstance(allow_folders, str | os.PathLike) else allow_folders
    access = Access(
        [Path(x).resolve() for x in (*[folder] * is_file, *(allowed or ()))],
        {host.lower() for host in names_of(allow_hosts or (), "a host")},
    )
    options["device"] = engine_of(device)
    network = Network(document, _Setting(folder, access, manager_of(assets), options))
    for issue in (*network.report.errors, *network.report.warnings):
        log.warning("%s at %s: %s", issue.code, issue.path, issue.message)
    return network
