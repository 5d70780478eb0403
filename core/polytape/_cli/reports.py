"""The commands that report on this installation."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from polytape._base.errors import DeviceError
from polytape._compiler.tuning.disk_cache import DiskCache
from polytape._plugins.devices import backends, find, listing
from polytape._plugins.loader import installed
from polytape.console import JsonOption, print_json, print_table


def devices(as_json: JsonOption = False) -> None:
    """List each backend's devices, and explain how to fix those that are missing or unusable."""
    listings = [listing(backend) for backend in backends().values()]
    try:
        default = find(None).id
    except DeviceError as error:  # Go on, since the list helps the user to fix POLYTAPE_DEVICE.
        default = None
        typer.echo(f"There is no default device: {error}", err=True)
    if as_json:
        found = [
            {
                "backend": found.backend,
                "devices": [{"id": info.id, **asdict(info)} for info in found.devices],
                "problem": found.problem,
                "unusable": [
                    {"id": info.id, **asdict(info), "problem": reason}
                    for info, reason in found.unusable.items()
                ],
            }
            for found in listings
        ]
        return print_json({"default": default, "backends": found})
    rows = [
        (
            f"{info.id} (default)" if info.id == default else info.id,
            info.name,
            info.kind,
            info.driver,
        )
        for found in listings
        for info in found.devices
    ]
    print_table(("device", "name", "kind", "driver"), rows)
    for listed in listings:
        for info, reason in listed.unusable.items():
            typer.echo(f"\n{info} cannot be used: {reason}")
        if listed.problem and not listed.unusable:
            typer.echo(f"\n{listed.backend}: no device: {listed.problem}")


def plugins(as_json: JsonOption = False) -> None:
    """List the installed plugins, what each provides, and any errors in loading it."""
    loaded = installed().loaded
    if as_json:
        return print_json({"plugins": [asdict(plugin) for plugin in loaded]})

    def summary(kind: str, names: list[str]) -> str:
        return f"{len(names)} {kind}" if len(names) > 8 else f"{kind}: {', '.join(names)}"

    rows = [
        (
            plugin.name,
            f"{plugin.distribution} {plugin.version}",
            "; ".join(summary(*item) for item in plugin.provides.items()),
            "; ".join(plugin.errors) or "ok",
        )
        for plugin in loaded
    ]
    print_table(("plugin", "from", "provides", "status"), rows)


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry first.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the disk cache of compiled kernels and tuning results."""
    disk = DiskCache()
    if clear:
        disk.clear()
    sizes = [size for _, size, _ in disk.entries()]
    if as_json:
        figures = {"entries": len(sizes), "bytes": sum(sizes), "max_bytes": disk.max_bytes}
        return print_json({"directory": str(disk.directory), **figures})
    used = f"{sum(sizes) / 2**20:.1f} of {disk.max_bytes / 2**20:.0f} MiB"
    typer.echo(f"{disk.directory}: {len(sizes)} entries, {used}")
