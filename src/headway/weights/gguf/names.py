"""GGUF files' names as they are published: by quantisation, in subfolders, and split into parts."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from headway.core.errors import ModelError

DEFAULT_QUANT = "Q4_K_M"

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"[-._/]((?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|(?:MX|NV)FP4\w*))(?=[-./])", re.I)
# A vision tower, an importance matrix, or layers that guess further tokens.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-._])imatrix\.gguf$|^(imatrix|mtp)[-._]", re.IGNORECASE)


def is_gguf_file(path: Path) -> bool:
    """Ollama keeps its models in files that have no suffix."""
    if path.suffix.lower() == ".gguf":
        return True
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def parts_of(path: Path) -> list[Path]:
    match = _PART.search(path.name)
    if not match:
        return [path]
    stem, count = path.name[: match.start()], int(match[2])
    names = (f"{stem}-{n:05}-of-{count:05}{path.suffix}" for n in range(1, count + 1))
    return [path.with_name(name) for name in names] or [path]


def models_among(names: Iterable[str]) -> list[str]:
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted(name for name in files if not _NOT_A_MODEL.search(Path(name).name))


def is_gguf_listing(names: list[str]) -> bool:
    """Whether these files hold GGUF models, and none in safetensors."""
    has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in names)
    return not has_safetensors and bool(models_among(names))


def choose_gguf(source: str, names: list[str], quant: str | None) -> list[str]:
    """The parts of the one model among the files of `source` that has this quantisation."""
    files = models_among(names)
    wanted = re.escape(quant or DEFAULT_QUANT)
    at_end = rf"[-._/]{wanted}(-\d{{5}}-of-\d{{5}})?\.gguf$"
    for pattern in (at_end, rf"[-./]{wanted}[-./]"):
        if found := [name for name in files if re.search(pattern, f"/{name}", re.IGNORECASE)]:
            first = min(found, key=len)
            return [str(part) for part in parts_of(Path(first))]
    if not files:
        raise ModelError(f"{source} has no GGUF files")
    quants = list(dict.fromkeys(map(quant_of, files)))
    raise ModelError(
        f"{source} has no {quant or DEFAULT_QUANT} among its GGUF files. It has "
        f"{', '.join(quants)}; name one, as in {source}:{quants[0]}"
    )


def quant_of(name: str) -> str:
    found = _QUANT.findall(f"/{name}")
    return found[-1] if found else Path(_PART.sub(".gguf", name)).stem


def choose_projector(model: str, names: Iterable[str]) -> list[str]:
    """The `mmproj` file for a model, unless each one's name says that it is another model's."""

    def words(name: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", _QUANT.sub("", f"/{Path(name).name}").lower()))

    def rank(name: str) -> tuple[int, bool, str]:
        return -len(words(name)), quant_of(name).upper() not in ("F16", "BF16"), name

    allowed = words(model) | {"mmproj", "model"}
    projectors = (name for name in names if {"mmproj", "gguf"} <= words(name) <= allowed)
    return sorted(projectors, key=rank)[:1]


def gguf_in_folder(folder: Path, quant: str | None) -> Path:
    names = [str(file.relative_to(folder)) for file in folder.rglob("*.[gG][gG][uU][fF]")]
    return folder / choose_gguf(str(folder), names, quant)[0]
