"""What a client may ask about a model, beyond its name."""

from typing import NamedTuple


class Facts(NamedTuple):
    family: str
    file_format: str
    precision: str
    parameters: int
    weight_bytes: int
    width: int
    """Of an encoder's result, or of the rows within a model that generates."""
    modified_at: float
    digest: str
    """It changes whenever the model's files do."""
