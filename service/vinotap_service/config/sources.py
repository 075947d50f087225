"""Layers the sources of settings. A flag beats a variable, which beats a model's table, which beats the file's top."""

import difflib
import math
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic_settings import EnvSettingsSource, TomlConfigSettingsSource

from vinotap_service.config.flags import FLAGS, flag_name, raw_settings, variable_name
from vinotap_service.config.schema import DEFAULT_MODEL, ModelSettings, Settings
from vinotap_service.config.values import InvalidValueError, adapter_sources, validate
from vinotap_service.errors import StartupError, gist
from vinotap_service.textfiles import read_text

Root = TypeVar("Root", Settings, ModelSettings)

_MODEL_KEYS = {"name", "aliases", "source"} | {name for name, flag in FLAGS.items() if flag.per_model} - {"model_name"}


@dataclass(frozen=True)
class _Layer:
    values: Mapping[str, Any]
    place: Callable[[str], str]  # how an error names one of its keys

    def taken_by(self, command: str) -> "_Layer":
        kept = {name: one for name, one in self.values.items() if name not in FLAGS or command in FLAGS[name].commands}
        return replace(self, values=kept)


class _ConfigFile(TomlConfigSettingsSource):
    def _read_files(self, files: Any, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        try:
            return tomllib.loads(read_text(files, f"--config {files}"))
        except tomllib.TOMLDecodeError as error:
            raise StartupError(f"{files} is not valid TOML: {gist(error)}.") from None


def read_settings(command: str, flags: Mapping[str, Any], models: Sequence[str] = ()) -> Settings:
    """`models` are the command's MODEL arguments."""
    return _read(command, _Layer({**flags, "model": models} if models else flags, flag_name), [])


def read_arguments(arguments: Mapping[str, Any]) -> Settings:
    """For a service whose flags come as a table like the config file's, as a Ray application's do."""
    return _read("service", *_read_table(arguments, "The application's args", Path.cwd(), "config"))


def _read(command: str, flags: _Layer, tables: list[_Layer]) -> Settings:
    found = EnvSettingsSource(raw_settings(command), env_prefix="VINOTAP_")()
    variables = _Layer({name: text.strip() for name, text in found.items() if text.strip()}, variable_name)
    top = _Layer({}, str)
    if path := flags.values.get("config") or variables.values.get("config"):
        file = Path(path).expanduser()
        top, own = _read_table(_ConfigFile(raw_settings(command), file).toml_data, str(file), file.parent.absolute())
        top, tables = top.taken_by(command), tables or own
    # A model that is asked for by name gets the table of that name, if there is one.
    asked = next((one.values["model"] for one in (flags, variables, top) if "model" in one.values), None)
    if asked or not tables:
        by_name, names = {table.values["name"]: table for table in tables}, _listed(asked or DEFAULT_MODEL)
        tables = [by_name.get(name) or _Layer({"name": name, "source": name}, lambda key: "MODEL") for name in names]
    models: list[ModelSettings] = []
    for table in tables:
        model = _build(ModelSettings, [flags, variables, table.taken_by(command), top])
        name = (not models and model.serving.model_name) or model.name
        taken = {one for other in models for one in (other.name, *other.aliases)}
        for key, twice in [("name", name), *(("aliases", alias) for alias in model.aliases)]:
            if twice in taken:
                raise StartupError(f"{table.place(key)} gives {twice!r} to two models; each needs names of its own.")
        models.append(replace(model, name=name, options=replace(model.options, model=table.values["source"])))
    _check_adapters(models)
    settings = _build(Settings, [flags, variables, top])
    return replace(settings, models=tuple(_with_crowd(model, settings.limits.max_requests) for model in models))


def _with_crowd(model: ModelSettings, max_requests: int) -> ModelSettings:
    """Fills in --equal-tokens-from, since a model's worker sees only its own settings."""
    crowd = model.serving.equal_tokens_from or math.ceil(0.75 * max_requests)
    return replace(model, serving=replace(model.serving, equal_tokens_from=crowd))


def _check_adapters(models: list[ModelSettings]) -> None:
    names = {name for model in models for name in (model.name, *model.aliases)}
    for model in (one for one in models if one.adapters.adapter):
        if model.ranks.ranks:
            raise StartupError(f"{model.name} has --adapter and --ranks, but adapters fit only rank 16; leave one out.")
        if model.options.engine == "optimum":
            raise StartupError(f"{model.name} has --adapter, which needs the paged engine; leave out --engine optimum.")
        own = {f"{name}:{adapter}" for name in (model.name, *model.aliases) for adapter in model.adapters.adapter}
        if both := own & names:
            raise StartupError(f"{min(both)!r} names both a model and an adapter of {model.name}; rename one of them.")


def _build(root: type[Root], layers: list[_Layer]) -> Root:
    def checked(kind: Any, prefix: str, names: list[str]) -> Any:
        sources = {name: next((one for one in layers if prefix + name in one.values), None) for name in names}
        given = {name: layer.values[prefix + name] for name, layer in sources.items() if layer}
        try:
            if empty := next((name for name, value in given.items() if value == ""), None):
                raise InvalidValueError(empty, "must be a value")
            return validate(kind, given)
        except InvalidValueError as error:
            key, layer = prefix + error.name, sources[error.name] or layers[0]
            shown = "" if key in FLAGS and FLAGS[key].about.secret else f", not {given[error.name]!r}"
            raise StartupError(f"{layer.place(key)} {error.problem}{shown}.") from None

    groups = {
        one.name: checked(one.type, one.metadata["prefix"], [own.name for own in fields(one.type) if own.metadata])  # type: ignore[arg-type]
        for one in fields(root)
        if one.metadata
    }
    built: Root = replace(checked(root, "", ["name", "aliases"] if root is ModelSettings else []), **groups)
    return built


def _read_table(table: Mapping[str, Any], file: str, folder: Path, *extra: str) -> tuple[_Layer, list[_Layer]]:
    """Checks all of it, also the values that a flag overrides or that this command does not take."""
    entries = table.get("models", [])
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise StartupError(f"{file}: models must be tables, each under its own [[models]].")
    rest = {key: value for key, value in table.items() if key != "models"}
    top = _file_layer(rest, f"{file}: ", {*FLAGS, "model", *extra}, folder)
    tables = [_file_layer(one, f"{file}: models[{index}].", _MODEL_KEYS, folder) for index, one in enumerate(entries)]
    _build(Settings, [top])
    for layer in (top, *tables):
        _build(ModelSettings, [layer])
    if isinstance(top.values.get("model"), dict):
        raise StartupError(f"{top.place('model')} must be a hub id or a folder; a table goes under [[models]].")
    return top, [_named(table, entry) for table, entry in zip(tables, entries, strict=True)]


def _named(table: _Layer, entry: Mapping[str, Any]) -> _Layer:
    """A model's name and its source each stand for the other if it is left out."""
    source = table.values.get("source", table.values.get("name"))
    if not (source and isinstance(source, str)):
        raise StartupError(f"{table.place('source')} must be a hub id or a folder.")
    return replace(table, values={"name": str(entry.get("source")), **table.values, "source": source})


def _file_layer(table: Mapping[str, Any], place: str, known: Collection[str], folder: Path) -> _Layer:
    values: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in values:
            raise StartupError(f"{place}{key} is given twice.")
        if name not in known:
            raise StartupError(f"{place}{key} is not a setting{_advice(name, known)}")
        # As text, like a flag's value: else `threads = true` would pass for 1.
        value = [_text(one) for one in value] if isinstance(value, list) else value
        values[name] = value if isinstance(value, dict | list) else _text(value)
        is_path = name in FLAGS and FLAGS[name].about.value in ("FILE", "FOLDER", "PATH")
        if isinstance(value, str) and value and is_path:
            values[name] = str(folder / Path(value).expanduser())
        elif isinstance(value, str) and name in ("source", "model"):
            values[name] = _located(value, folder)
        elif name == "adapter":
            with suppress(ValueError):  # reported with the other bad values
                values[name] = {own: _located(one, folder) for own, one in adapter_sources(values[name]).items()}
    return _Layer(values, lambda key: place + key)


def _located(source: str, folder: Path) -> str:
    """A source that is a relative path is relative to the config file. Without its `./`, a folder is a hub id."""
    is_relative = source.startswith(".") or (source.lower().endswith(".gguf") and (folder / source).is_file())
    return str(folder / source) if is_relative else source


def _advice(name: str, known: Collection[str]) -> str:
    if name in FLAGS:
        return " here; it applies to all models, so put it above the first [[models]]."
    if name in _MODEL_KEYS:
        return " here; put it under a [[models]]."
    near = difflib.get_close_matches(name.lower(), known, 1)
    return f"; did you mean {near[0]}?" if near else "; `vinotap serve --help` lists them."


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _listed(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value
