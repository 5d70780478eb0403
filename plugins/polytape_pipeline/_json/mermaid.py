"""Renders a network's graph as a Mermaid flowchart."""

from __future__ import annotations

import itertools
import re

from polytape_pipeline._json import schema
from polytape_pipeline._json.report import Report
from polytape_pipeline._json.validation import resolve_connections


def mermaid(network: schema.Network) -> str:
    """Draw pipelines as subgraphs of stages. Autorun links are thick, and others are dotted."""
    lines, boxes = ["flowchart LR"], {}
    for k, pipeline in enumerate(network.pipelines):
        boxes[pipeline.id] = f"p{k}"
        nodes = {stage.stage_id: f"p{k}s{j}" for j, stage in enumerate(pipeline.stages)}
        lines.append(f'  subgraph p{k}["{_text(pipeline.id)}"]')
        for stage in pipeline.stages:
            label = "<br/>".join(map(_text, [stage.stage_id, *map(_operation, stage.operations)]))
            lines.append(f'    {nodes[stage.stage_id]}["{label}"]')
        for source, output, target, input in resolve_connections(
            pipeline, "", Report()
        ).connections:
            lines.append(f"    {nodes[source]} -->{_label(output, input)} {nodes[target]}")
        if not pipeline.connections:
            lines += [f"    {a} --> {b}" for a, b in itertools.pairwise(nodes.values())]
        lines.append("  end")
    for link in network.inter_pipeline_links:
        arrow = ("==>" if link.autorun else "-.->") + _label(link.from_output, link.to_input)
        lines.append(f"  {boxes[link.from_pipeline]} {arrow} {boxes[link.to_pipeline]}")
    return "\n".join(lines)


def _operation(config: schema.Operation) -> str:
    if config.op_kind == "expression_cpu":
        return "; ".join(f"{key} = {text}" for key, text in config.named_arguments.items())
    return {"cpu": f"cpu: {config.operation}", "shader": "shader"}.get(
        config.op_kind, f"{config.operation}"
    )


def _label(output: str, input: str) -> str:
    return "" if (output, input) == ("output", "input") else f'|"{_text(f"{output} to {input}")}"|'


def _text(text: str) -> str:
    """Escape a label with entity codes, so that it is not parsed as Mermaid or HTML."""
    return re.sub(r"[^\w .,:=+\-/()]", lambda found: f"#{ord(found[0])};", text) or " "
