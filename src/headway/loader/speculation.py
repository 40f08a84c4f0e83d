"""Finds the sources of guesses that a model has, and gives them their share of its memory."""

import logging

import numpy as np

from headway.config.options import Options
from headway.core.errors import ModelError
from headway.core.sizes import format_size, parse_size
from headway.core.step import HiddenExecutor, StepInput
from headway.engine.warmup import seed_cost_model
from headway.loader.backend import Backend
from headway.models.families import build_program, family_of
from headway.models.footprint import Footprint
from headway.models.program import Program
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.scheduler import Scheduler
from headway.speculation.draft_model import DraftModel
from headway.speculation.drafter import Drafter
from headway.speculation.grammar import GrammarGuesser
from headway.speculation.guesser import Guesser
from headway.speculation.lookup import Lookup
from headway.speculation.prediction_head import PredictionHead
from headway.speculation.speculator import Speculator
from headway.weights.checkpoint import Checkpoint
from headway.weights.precision import Quantization, choose_precisions
from headway.weights.source import find_model, open_checkpoint

logger = logging.getLogger(__name__)

# Guesses pay only beside a few streams, so no more than this many contexts are ever needed.
_MOST_CONTEXTS = 4


class Speculation:
    """Its methods are called once each, in this order, between those of the back end."""

    def __init__(self, options: Options, checkpoint: Checkpoint) -> None:
        self._options, self.pool_bytes = options, 0
        self._source, self._quantization = checkpoint, options.quantization
        self._program: Program | None = None
        if options.draft_model:
            self._source = open_checkpoint(find_model(options.draft_model))
            self._program = build_program(self._source.config, options.max_model_len)
            if self._program.is_encoder:
                raise ModelError(f"the draft model {options.draft_model} does not generate text")
            self._source.check(self._program.tensors)
            _check_vocabulary(self._source, checkpoint)
            self._quantization = _draft_quantization(self._program, self._source)
        elif options.speculation:
            self._program = _head_of(checkpoint)

    def prepare(self, backend: Backend) -> None:
        if self._program:
            self._companion = backend.beside(self._program, self._source, self._quantization)

    def take_share(self, program: Program, footprint: Footprint, spare: int) -> int:
        """The bytes that the guessing model takes from the KV cache, in proportion to its needs."""
        if not self._program:
            return 0
        options, size = self._options, self._options.block_size
        own = Footprint.declared(self._program.cache_groups, options.kv_cache_dtype)
        context = min(options.max_model_len or program.max_context, self._program.max_context)
        wanted, served = own.allocated(context, size), footprint.allocated(context, size)
        if options.kv_cache_size is None:
            # Spare memory was measured before its weights were there.
            weights = self._companion.weight_bytes
            pool = max(0, spare - weights)
        else:
            weights, pool = 0, parse_size(str(options.kv_cache_size))
        share = min(pool * wanted // (wanted + served), _MOST_CONTEXTS * wanted)
        if options.max_model_len:
            share = min(share, max(0, pool - served))  # The context that was asked for comes first.
        self.pool_bytes = max(share, own.allocated(1, size))
        self._limits = SchedulerConfig(
            pages=self.pool_bytes // own.unit(size),
            costs=own.costs(size),
            block_size=size,
            max_model_len=context,
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens,
            max_queue=0,
            prefix_caching=options.enable_prefix_caching and bool(options.draft_model),
        )
        return share + weights

    def start(
        self, scheduler: Scheduler, executor: HiddenExecutor, program: Program
    ) -> Speculator | None:
        if not self._options.speculation:
            return None
        guessers: list[Guesser] = [Lookup()]
        if self._program:
            own = self._companion.start(self._limits)
            guessers.append(self._model_guesser(self._program, own, executor, program.vocab_size))
            logger.info(
                "Guesses come from %s: %s of weights, and %s of the KV cache",
                self._options.draft_model or "the checkpoint's prediction head",
                *map(format_size, (self._companion.weight_bytes, self.pool_bytes)),
            )
        return Speculator(scheduler, [*guessers, GrammarGuesser()])

    def _model_guesser(
        self, program: Program, own: HiddenExecutor, served: HiddenExecutor, vocab_size: int
    ) -> Guesser:
        def give_hidden(step: StepInput) -> None:
            own.give_hidden(np.zeros((len(step.tokens), program.head.inputs), np.float32))

        cost = seed_cost_model(own, self._limits, program, give_hidden)
        drafter = Drafter(own, cost, self._limits, program.vocab_size)
        if self._options.draft_model:
            return DraftModel(drafter, vocab_size)
        return PredictionHead(drafter, own, served)


def _head_of(checkpoint: Checkpoint) -> Program | None:
    build = family_of(checkpoint.config).build_head
    if not build:
        return None
    program = build(checkpoint.config)
    projection = program.matrices[1].parts[0]
    try:
        checkpoint.tensor(projection)
    except ModelError:
        return None
    try:
        checkpoint.check(program.tensors)
    except ModelError as error:
        logger.warning("The checkpoint's prediction head is not used: %s", error)
        return None
    return program


def _check_vocabulary(draft: Checkpoint, served: Checkpoint) -> None:
    """Special tokens may differ, since a wrong guess does no harm. The words may not."""
    tokenizers = draft.tokenizer(), served.tokenizer()
    added = {token for each in tokenizers for token in each.get_added_tokens_decoder()}
    ours, theirs = ({i: text for text, i in each.get_vocab().items()} for each in tokenizers)
    for token in sorted((ours.keys() & theirs.keys()) - added):
        if ours[token] != theirs[token] and "[PAD" not in ours[token] + theirs[token]:
            raise ModelError(
                f"the draft model has another vocabulary: its token {token} is {ours[token]!r}, "
                f"and the served model's is {theirs[token]!r}"
            )


def _draft_quantization(program: Program, checkpoint: Checkpoint) -> Quantization:
    """Rounding a draft model changes no reply, and makes its guesses twice as quick."""
    is_quantised = "stored" in choose_precisions(program, checkpoint, "none").values()
    return "none" if is_quantised else "int8"
