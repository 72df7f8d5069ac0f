"""Tell what m3q wrote in an output folder from what its user added or changed, and where m3q may not write at all."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from m3q.checkpoint.checksums import checksum_of, read_checksum
from m3q.checkpoint.reader import INDEX_FILE, is_own
from m3q.configs.card import CARD_FILE, without_scores
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.stored import MAX_JSON_BYTES
from m3q.configs.units import user_path
from m3q.errors import InputError

RESTORE_TOKENIZER = "Copy it from the original model."
_NEVER_EDITED = (".safetensors", INDEX_FILE, MANIFEST_FILE, MEASUREMENT_FILE)  # a change to one of these is damage
_MEANT_TO_BE_EDITED = (".md", ".gitattributes", ".jinja", "generation_config.json", PLAN_FILE)


def output_folder(source: str, given: Path | None, label: str) -> Path:
    """Return `given`, or else a folder in the current one that is named after the source."""
    place = user_path(source).resolve()
    folder = user_path(given) if given else Path(f"{place.name}-{label}")
    require_outside(folder, place)
    return folder


def require_outside(output: Path, source: Path) -> None:
    if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{output} is the source, or inside it, and m3q never writes there. Choose another -o.")


def require_ancestors_spared(output: Path, folder: Path) -> None:
    """Refuse an output in any folder that this checkpoint was made from: `eval` and `verify` still need those."""
    waiting, seen = [folder], {folder}
    while waiting:
        manifest = Manifest.of(waiting.pop())
        for made_from in (manifest.source, (manifest.conversion or {}).get("from", {})) if manifest else ():
            names = (None if made_from.get("revision") else made_from.get("name"), made_from.get("adapter"))
            for ancestor in {user_path(str(name)) for name in names if name} - seen:
                if ancestor.is_dir() and output.resolve().is_relative_to(ancestor.resolve()):
                    raise InputError(
                        f"{folder} was made from {ancestor}, so m3q never writes there. Choose another -o."
                    )
                waiting.append(ancestor)
                seen.add(ancestor)


def is_as_written(folder: Path, name: str, manifest: Manifest) -> bool:
    """Whether the file still has its checksum. Scores that `eval` put in the card do not count as an edit."""
    path, written = folder / name, manifest.checksums.get(name)
    if not written or not path.is_file() or not is_own(path, folder):
        return False
    if name == CARD_FILE and path.stat().st_size < MAX_JSON_BYTES:
        return checksum_of(without_scores(path.read_bytes())) == written
    return read_checksum(path) == written


def may_be_edited(name: str, manifest: Manifest) -> bool:
    """Whether a change to the file is the user's right. So it is for a tokenizer that a conversion found broken."""
    faults = [note for note in map(str, (manifest.conversion or {}).get("notes") or ()) if RESTORE_TOKENIZER in note]
    # A missing template may be added to the tokenizer's config, but is no reason for the vocabulary to change.
    was_broken = any(name == "tokenizer_config.json" or name in fault for fault in faults)
    return name.endswith(_MEANT_TO_BE_EDITED) or (name.startswith("tokenizer") and was_broken)


def changed_files(folder: Path, manifest: Manifest) -> list[str]:
    """List the manifest's files that are there and no longer have their checksums."""
    present = (name for name in manifest.checksums if (folder / name).exists())
    return [name for name in present if not is_as_written(folder, name, manifest)]


def users_files(folder: Path, new: Mapping[str, str | None]) -> list[str]:
    """List the files that publishing would replace or remove, and that m3q cannot show that it wrote."""
    manifest = Manifest.of(folder)
    listed = set(manifest.files if manifest else ())

    def is_m3qs(name: str) -> bool:
        if manifest and name in listed and (name.endswith(_NEVER_EDITED) or is_as_written(folder, name, manifest)):
            return True
        return new.get(name) is not None and read_checksum(folder / name) == new[name]

    return [name for name in sorted(listed | new.keys()) if (folder / name).exists() and not is_m3qs(name)]


def require_replaceable(folder: Path, new: Mapping[str, str | None]) -> None:
    """Refuse to replace edited files. A manifest of version 1 cannot tell, so its files are set aside instead."""
    manifest = Manifest.of(folder)
    unknown = manifest.files if manifest and not manifest.checksums else ()
    if names := [name for name in users_files(folder, new) if name not in unknown]:
        raise InputError(
            f"{folder / names[0]} is not as m3q wrote it, and the new result would replace it. "
            "Move it away, or choose another -o."
        )


def set_aside(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Rename each file to a free name that ends in `.kept`. Returns the new names."""
    kept = {}
    for name in names:
        kept[name] = f"{name}.kept"
        while (folder / kept[name]).exists():
            kept[name] += ".kept"
        (folder / name).rename(folder / kept[name])
    return kept
