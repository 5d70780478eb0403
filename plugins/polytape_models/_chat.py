"""Renders a conversation with a model's chat template, as transformers does."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

import polytape as pt
from polytape_models._folder import Folder, ModelError, Settings, import_optional

TEMPLATE_FILES = "chat_template.jinja", "additional_chat_templates/*.jinja"
# Transformers' `{% generation %}` tag only marks the training targets, so it can be ignored.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_REASONING = "reasoning_content", "thinking", "reasoning"
_SENTINEL = "POLYTAPE_CONTINUES_HERE"


class ChatPrompt(list[int]):
    """The tokens of a conversation, as a list that also carries stop tokens.

    `Tokenizer.chat` returns one, and `Generator.generate` stops at its `stop_tokens` as well as at
    the model's. Slicing, `+`, `*`, copying and pickling keep them. If you convert the prompt to an
    array, pass `stop=model.stop_tokens + prompt.stop_tokens` instead.

    Attributes:
        stop_tokens: The tokens that end the reply: the tokenizer's `eos_token`.
    """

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
        """Return a copy that has the same stop tokens."""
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
    """Return the conversation as text. `chat_template` is a template, or the name of one."""
    settings.choice("sanitize_control_tokens", [False])
    if tools is not None and not all(isinstance(tool, Mapping) for tool in tools):
        raise pt.ArgumentError("tools must be a list of dicts, each with a function's JSON schema")
    chat = _normalize_messages(messages)
    given = {"add_generation_prompt": not continue_final_message, "documents": None, **variables}
    if continue_final_message:
        last = chat[-1].get("content")
        if continue_final_message is not True or not isinstance(last, str):
            raise pt.ArgumentError(
                "continue_final_message must be True, and the last 'content' must be a string"
            )
        if given["add_generation_prompt"]:
            raise pt.ArgumentError("give continue_final_message or add_generation_prompt, not both")
        chat[-1]["content"] = f"{last}{_SENTINEL} "
    template = _select_template(folder, settings, chat_template, tools is not None)
    # A template is untrusted code. The sandbox limits what it can access, but not its running time.
    sandbox = import_optional("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_raise_exception, strftime_now=datetime.datetime.now().strftime
    )
    try:
        compiled = sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with", template))
        text: str = compiled.render(given, messages=chat, tools=tools)
    except Exception as error:
        raise ModelError(f"the chat template of {folder} failed: {error}") from None
    if not continue_final_message:
        return text
    before, sentinel, after = text.rpartition(_SENTINEL)
    if not sentinel:
        raise ModelError(f"the chat template of {folder} drops the message that is to be continued")
    # If the template trimmed the space after the sentinel, it would also have trimmed the message.
    return before if after.startswith(" ") else before.rstrip()


def _normalize_messages(messages: str | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copy the messages without None values, and with reasoning under each key templates use."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    listed: list[Any] = list(messages) if isinstance(messages, Sequence) else []
    if not (listed and all(map(_is_message, listed))):
        raise pt.ArgumentError(
            "messages must be a list of dicts with a 'role', and a 'content' or 'tool_calls'"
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


def _select_template(
    folder: Folder, settings: Settings, requested: str | None, has_tools: bool
) -> str:
    templates = _read_templates(folder, settings)
    if requested is not None:
        if requested not in templates and "{" not in requested:
            raise ModelError(
                f"{folder} has no chat template {requested!r}, only {sorted(templates)}"
            )
        return templates.get(requested, requested)
    if not templates:
        raise ModelError(f"{folder} has no chat template: give it a plain prompt")
    name = "tool_use" if has_tools and "tool_use" in templates else "default"
    if name not in templates:
        raise ModelError(
            f"{folder} has no default chat template: give chat_template= one of {sorted(templates)}"
        )
    return templates[name]


def _read_templates(folder: Folder, settings: Settings) -> dict[str, str]:
    """Return the templates by name. Template files override those in tokenizer_config.json."""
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
    """Replaces Jinja's `tojson` filter, which escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(reason: str) -> NoReturn:
    raise ValueError(reason)
