"""Limit each sequence to one window of cells in the sliding-window attention (SWA) cache.

That cache holds one window per sequence plus one batch. llama.cpp reuses a cell outside the window only if a single
sequence references it, so forking a long prompt would leave no free cells. Each sequence that continues after a pass
therefore drops its stale cells. No API removes cells from the SWA cache alone, but restoring a state saved with
LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY replaces all of a sequence's cells in it.
"""

from typing import Any

import llama_cpp
import numpy as np

from jev_gguf.engine.prefixes.tree import Snapshot
from jev_gguf.llama import backend
from jev_gguf.llama.batch import as_pointer
from jev_gguf.llama.placement import Placement

_SWA_ONLY = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def drop_stale_cells(context: Any, placement: Placement, sequence_id: int) -> None:
    """Remove the sequence's SWA cells that precede its window.

    The first scratch sequence, whose id is `placement.n_sequences`, must be empty, and is left empty.
    """
    memory, scratch_id = llama_cpp.llama_get_memory(context), placement.n_sequences
    window_start = llama_cpp.llama_memory_seq_pos_max(memory, sequence_id) + 1 - placement.sliding_window
    if llama_cpp.llama_memory_seq_pos_min(memory, sequence_id) >= window_start:
        return
    if placement.policy == "serial":
        # Moving the entire window keeps its cells in order, so attention always sums them in the same order.
        _restore_window(context, sequence_id, _save_window(context, sequence_id))
        return
    # Only the oldest cell is copied through the host. The scratch sequence references the others in the meantime.
    llama_cpp.llama_memory_seq_cp(memory, sequence_id, scratch_id, window_start, window_start + 1)
    oldest_cell_state = _save_window(context, scratch_id)
    llama_cpp.llama_memory_seq_cp(memory, sequence_id, scratch_id, window_start + 1, -1)
    llama_cpp.llama_memory_seq_rm(memory, sequence_id, window_start + 1, -1)
    _restore_window(context, sequence_id, oldest_cell_state)
    llama_cpp.llama_memory_seq_cp(memory, scratch_id, sequence_id, window_start + 1, -1)
    llama_cpp.llama_memory_seq_rm(memory, scratch_id, -1, -1)


def _save_window(context: Any, sequence_id: int) -> Snapshot:
    state = np.empty(llama_cpp.llama_state_seq_get_size_ext(context, sequence_id, _SWA_ONLY), np.uint8)
    if not llama_cpp.llama_state_seq_get_data_ext(context, as_pointer(state), state.size, sequence_id, _SWA_ONLY):
        raise RuntimeError(f"saving the sliding window of sequence {sequence_id} failed: {backend.pop_errors()}")
    return state


def _restore_window(context: Any, sequence_id: int, state: Snapshot) -> None:
    if not llama_cpp.llama_state_seq_set_data_ext(context, as_pointer(state), state.size, sequence_id, _SWA_ONLY):
        raise RuntimeError(f"restoring the sliding window of sequence {sequence_id} failed: {backend.pop_errors()}")
