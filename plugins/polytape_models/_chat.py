"""Renders a conversation with a model's chat template, as transformers does."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

import polytape as pt
from polytape_models._folder import Folder, ModelError, Settings, library

TEMPLATE_FILES = "chat_template.jinja", "additional_chat_templates/*.jinja"
# Transformers' own tag, which only marks what is trained on.
_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_REASONING = "reasoning_content", "thinking", "reasoning"
_CUT = "POLYTAPE_CONTINUES_HERE"


class ChatPrompt(list[int]):
    """The tokens of a conversation. The answer to it also ends at its `stop_tokens`."""

    def __init__(self, tokens: Iterable[int], stop_tokens: Iterable[int] = ()) -> None:
        super().__init__(tokens)
        self.stop_tokens = tuple(stop_tokens)

    def __add__(self, tokens: list[int]) -> ChatPrompt:  # type: ignore[override]
        return ChatPrompt([*self, *tokens], self.stop_tokens)

    def __radd__(self, tokens: list[int]) -> ChatPrompt:
        return ChatPrompt([*tokens, *self], self.stop_tokens)

    def __mul__(self, count: SupportsIndex) -> ChatPrompt:
        return ChatPrompt(super().__mul__(count), self.stop_tokens)

    __rmul__ = __mul__

    def copy(self) -> ChatPrompt:
        """The same tokens and stop tokens."""
        return ChatPrompt(self, self.stop_tokens)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return ChatPrompt(found, self.stop_tokens) if isinstance(index, slice) else found


def render(
    folder: Folder,
    settings: Settings,
    messages: str | Sequence[Mapping[str, Any]],
    *,
    chat_template: str | None = None,
    continue_final_message: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    **variables: Any,
) -> str:
    """The text of the conversation. `chat_template` is a template, or the name of one."""
    settings.choice("sanitize_control_tokens", [False])
    if tools is not None and not all(isinstance(tool, Mapping) for tool in tools):
        raise pt.ArgumentError("tools are a list of dicts, each with a function's JSON schema")
    chat = _normalized(messages)
    given = {"add_generation_prompt": not continue_final_message, "documents": None, **variables}
    if continue_final_message:
        last = chat[-1].get("content")
        if continue_final_message is not True or not isinstance(last, str):
            raise pt.ArgumentError("continue_final_message=True continues a last 'content' string")
        if given["add_generation_prompt"]:
            raise pt.ArgumentError("give continue_final_message or add_generation_prompt, not both")
        chat[-1]["content"] = f"{last}{_CUT} "
    template = _template(folder, settings, chat_template, tools is not None)
    # A template is a stranger's code. The sandbox bounds what it reaches, and not its time.
    sandbox = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
    try:
        compiled = sandbox.from_string(_MARK.sub(r"\1\2with", template))
        text: str = compiled.render(given, messages=chat, tools=tools)
    except Exception as error:
        raise ModelError(f"the chat template of {folder} failed: {error}") from None
    if not continue_final_message:
        return text
    before, cut, after = text.rpartition(_CUT)
    if not cut:
        raise ModelError(f"the chat template of {folder} drops the message that is to be continued")
    # A template that trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()


def _normalized(messages: str | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copies without their Nones, and with any reasoning under each name that templates read."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    listed: list[Any] = list(messages) if isinstance(messages, Sequence) else []
    if not (listed and all(map(_is_message, listed))):
        raise pt.ArgumentError(
            "messages are a list of dicts with a 'role', and a 'content' or 'tool_calls'"
        )
    chat = []
    for given in listed:
        message = {key: value for key, value in given.items() if value is not None}
        if reasoning := [message[key] for key in _REASONING if key in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        chat.append(message)
    return chat


def _is_message(message: Any) -> bool:
    keys = message.keys() if isinstance(message, Mapping) else ()
    return "role" in keys and ("content" in keys or "tool_calls" in keys)


def _template(folder: Folder, settings: Settings, asked: str | None, has_tools: bool) -> str:
    templates = _templates(folder, settings)
    if asked is not None:
        if asked not in templates and "{" not in asked:
            raise ModelError(f"{folder} has no chat template {asked!r}, only {sorted(templates)}")
        return templates.get(asked, asked)
    if not templates:
        raise ModelError(f"{folder} has no chat template: give it a plain prompt")
    name = "tool_use" if has_tools and "tool_use" in templates else "default"
    if name not in templates:
        raise ModelError(
            f"{folder} has no default chat template: give chat_template= one of {sorted(templates)}"
        )
    return templates[name]


def _templates(folder: Folder, settings: Settings) -> dict[str, str]:
    """By name. Files take the place of all that tokenizer_config.json holds."""
    default, others = TEMPLATE_FILES
    files = {"default": default} if folder.has(default) else {}
    files |= {x.stem: x.relative_to(folder.path).as_posix() for x in folder.path.glob(others)}
    if files:
        return {name: folder.text(file) for name, file in files.items()}
    given = settings.values.get("chat_template")
    if isinstance(given, list):
        entries = [Settings(entry, f"{settings.where}: chat_template") for entry in given]
        return {entry.get("name", str): entry.get("template", str) for entry in entries}
    if isinstance(given, dict):
        return {name: settings.section("chat_template").get(name, str) for name in given}
    return {} if given is None else {"default": settings.get("chat_template", str)}


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
