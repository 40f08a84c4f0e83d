"""Finds a model's vision tower, and counts what it will cost."""

import logging
from typing import NamedTuple

from headway.config.options import Options
from headway.core.errors import ModelError
from headway.frontend.images import ImageReader
from headway.images.sources import ImageSources
from headway.models import ops
from headway.models.encoder_ops import InputAttention
from headway.models.vision.ops import MergePatches
from headway.models.vision.tower import Tower
from headway.scheduler.images import CACHE_BYTES, MAX_HELD_BYTES, TowerCost
from headway.text.tokenizer import Tokenizer
from headway.weights.checkpoint import Checkpoint
from headway.weights.tower_files import TowerFiles, open_tower

logger = logging.getLogger(__name__)

_FLOAT_BYTES = 4
# Attention runs in floats, and products may run in integers.
_ATTENTION_WEIGHT = 2


class Vision(NamedTuple):
    tower: Tower
    files: TowerFiles
    reader: ImageReader

    @property
    def cost(self) -> TowerCost:
        rows, stages = self.tower.processor.merge**2, [(0.0, 0.0)]
        for op in self.tower.program.ops:
            if isinstance(op, MergePatches):
                rows = 1
            elif isinstance(op, InputAttention):
                stages.append((0.0, _ATTENTION_WEIGHT * 4 * op.queries.width * rows**2))
            elif isinstance(op, ops.Linear):
                stages[-1] = stages[-1][0] + 2 * op.matrix.size * rows, stages[-1][1]
        return TowerCost(tuple(stages), _FLOAT_BYTES * self.tower.program.result_width)

    @property
    def working_bytes(self) -> int:
        """The largest image's buffers, and the room for pixels and embeddings."""
        program, processor = self.tower.program.ops, self.tower.processor
        merge = [type(op) for op in program].index(MergePatches)
        widths = [each.width for each in {b for op in program[:merge] for b in op.find(ops.Buffer)}]
        patches = processor.most_tokens * processor.merge**2
        buffers = _FLOAT_BYTES * patches * (sum(widths) + max(widths))
        return buffers + MAX_HELD_BYTES + CACHE_BYTES


def open_vision(
    checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int, options: Options
) -> Vision | str:
    """Or else why the model cannot see. A tower that cannot be used does not keep it from text."""
    if options.language_model_only:
        return "it is served with --language-model-only"
    sources = ImageSources.of(options.allowed_media_domains, options.allowed_local_media_path)
    added = tokenizer.added_ids
    try:
        files = open_tower(checkpoint, added, options.max_image_tokens, options.mmproj)
        if not files:
            return "it has no vision tower that Headway can run"
        tower = files.family.build(files.settings)
        files.check(tower.program.tensors)
    except ModelError as error:
        if options.mmproj:
            raise
        logger.warning("This model will read only text, because %s", error)
        return "its vision tower could not be loaded"
    # The token is never embedded, so any other will do if the model lacks it.
    row_id = added.get(tower.processor.row_token, 0)
    two_way = tower.two_way != "never"
    reader = ImageReader(tower.processor, sources, row_id if row_id < vocab_size else 0, two_way)
    return Vision(tower, files, reader)
