"""Form fields, generated from the declarations of options."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from nicegui import ui

from dreamtune.settings.groups import GROUPS
from dreamtune.settings.options import Options
from dreamtune.web.pages.widgets import FIELD, Problem, box

FLAG = re.compile(r"(?<!\S)--([a-z][a-z\d-]*)")


class Field:
    """A widget whose value is the option's. What cannot be read is passed on as it is, for the option to refuse."""

    def __init__(self, kind: Any, default: Any, label: str, about: str) -> None:
        if get_origin(kind) in (UnionType, Union):
            (kind,) = set(get_args(kind)) - {NoneType}
        self.label = label
        self._default = default
        self._is_list = get_origin(kind) is tuple
        self._kind = get_args(kind)[0] if self._is_list else kind
        self._is_text = get_origin(self._kind) is not Literal and self._kind is not bool  # typed, and not chosen
        with box("field") as self.box:
            self.widget = self._widget(label)
            ui.label(about).classes("hint")
            self.problem = Problem()

    @property
    def value(self) -> Any:
        """The option's value, or None if it is left at its default."""
        value = self._parse(self.widget.value) if self._is_text else self.widget.value
        return None if value in ([], self._default) else value

    @value.setter
    def value(self, value: Any) -> None:
        if self._is_text:
            self.widget.value = self._as_text(value)
        elif value is not None:
            self.widget.value = value
        else:
            self.widget.value = [] if self._is_list else self._default

    def _as_text(self, value: Any) -> str:
        if value is None:
            return ""
        return "\n".join(map(str, value)) if self._is_list else str(value)

    def _parse(self, text: str) -> Any:
        if self._is_list:
            return [self._parse_item(line) for line in text.splitlines() if line.strip()]
        return self._parse_item(text) if text.strip() else None

    def _parse_item(self, text: str) -> Any:
        if self._kind in (int, float):
            with suppress(ValueError):
                return self._kind(text)
        # Explorer's "Copy as path" adds quotes.
        return re.sub(r'^"((?:\w:|\\)\\[^"]*)"$', r"\1", text.strip())

    def _widget(self, label: str) -> ui.checkbox | ui.select | ui.input:
        if self._kind is bool and self._default is not None:
            return ui.checkbox(label, value=self._default).props("dense")
        if not self._is_text:
            choices = list(get_args(self._kind)) or [True, False]
            value = list(self._default) if self._is_list else self._default
            select = ui.select(choices, label=label, value=value, multiple=self._is_list, clearable=value is None)
            return select.props(FIELD)
        if self._is_list:
            return ui.textarea(label, placeholder="One on each line").props(f"{FIELD} autogrow")
        return ui.input(label, placeholder=None if self._default is None else str(self._default)).props(FIELD)


class Form:
    def __init__(self, options: type[Options], on_change: Callable[[], Any] = lambda: None) -> None:
        self._declared = {declared.name: (declared, rules) for declared, rules in options.declarations()}
        self._on_change = on_change
        self.fields: dict[str, Field] = {}

    def add(self, name: str, label: str = "", about: str | None = None) -> Field:
        declared, rules = self._declared[name]
        label = label or name.replace("_", " ").capitalize()
        field = Field(declared.type, declared.default, label, rules.help if about is None else about)
        field.widget.on_value_change(self._on_change)
        self.fields[name] = field
        return field

    def add_the_rest(self, without: Collection[str]) -> None:
        """Adds a field for every option that has none yet, folded away by group."""
        groups: dict[str, list[str]] = {group: [] for group in GROUPS}
        for name, (_, rules) in self._declared.items():
            if name not in self.fields and name not in without:
                groups.setdefault(rules.group, []).append(name)
        for group, names in groups.items():
            if not names:
                continue
            with ui.expansion(group).classes("fold"), box("fields"):
                for name in names:
                    self.add(name)

    def values(self) -> dict[str, Any]:
        return {name: value for name, field in self.fields.items() if (value := field.value) is not None}

    def fill(self, values: Mapping[str, Any]) -> None:
        for name in self.fields.keys() & values.keys():
            self.fields[name].value = values[name]

    def hide(self, names: Collection[str]) -> None:
        """Hides these fields and shows the others. One that is filled in stays, so that it can be cleared."""
        for name, field in self.fields.items():
            field.box.visible = name not in names or field.value is not None

    def blame(self, message: str) -> Field | None:
        """Shows the message at the first field that it names, unfolds that field, and returns it."""
        named = [self._field_of(flag) for flag in FLAG.finditer(message)]
        cause = next(filter(None, named), None)
        for field in self.fields.values():
            field.problem.text = self.reworded(message) if field is cause else ""
        if not cause:
            return None
        for element in cause.box.ancestors():
            if isinstance(element, ui.expansion):
                element.open()
        return cause

    def reworded(self, message: str) -> str:
        """The message with the labels of fields in place of their flags."""

        def label(flag: re.Match[str]) -> str:
            field = self._field_of(flag)
            return f"“{field.label}”" if field else flag[0]

        return FLAG.sub(label, message)

    def _field_of(self, flag: re.Match[str]) -> Field | None:
        return self.fields.get(flag[1].replace("-", "_"))
