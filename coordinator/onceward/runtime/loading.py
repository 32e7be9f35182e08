"""Getting a session's state from the log: a checkpoint if there is a sound one, then a replay.

A checkpoint is disposable. One that is missing, damaged or from another release only means a longer replay.
"""

import zlib
from itertools import islice

import msgspec
from msgspec import Struct

from onceward.core.fold import fold
from onceward.core.history import History
from onceward.core.state import ImpossibleEvent, State
from onceward.models.protocol import Message
from onceward_eventlog.errors import DatabaseDamaged
from onceward_eventlog.reader import Reader

_STAMP = b"state 1"  # change it whenever `State` or `fold` does


class Loaded(Struct, frozen=True, eq=False):
    stream: int
    state: State
    checkpoint_seq: int
    whole: bool = True


def load(reader: Reader, session: str, known: Loaded | None = None, limit: int | None = None) -> Loaded:
    """The session as the log has it now, or `limit` events nearer to that than what is `known` already."""
    if not reader.stream(session):
        return Loaded(0, State(), 0)
    with reader.snapshot():
        stream = reader.stream(session)
        if known is None or known.stream != stream:
            state = restore(reader.checkpoint(stream)) or State()
            known = Loaded(stream, state, state.seq)
        state = known.state
        try:
            for event in islice(reader.events(stream, state.seq), limit):
                state = fold(state, event)
        except ImpossibleEvent as error:
            raise DatabaseDamaged(f"{reader.path} is damaged: in session {session!r}, {error}") from error
    return Loaded(stream, state, known.checkpoint_seq, state.seq - known.state.seq != limit)


def checkpoint_due(state: State, checkpoint_seq: int) -> bool:
    """Only once a replay would cost far more than what a checkpoint holds, so never without compaction."""
    messages = len(state.history) + (len(state.step.calls) if state.step else 0)
    return state.seq - checkpoint_seq > 200 + 8 * messages + len(state.inbox) // 4


def save(state: State) -> bytes:
    body = msgspec.msgpack.encode(state, enc_hook=list)
    return _seal(body) + body


def restore(saved: bytes | None) -> State | None:
    if not saved or saved[:4] != _seal(body := saved[4:]):
        return None
    try:
        return msgspec.msgpack.decode(body, type=State, dec_hook=_history)
    except msgspec.DecodeError:
        return None


def _history(_: type, messages: object) -> History:
    return History(msgspec.convert(messages, list[Message]))


def _seal(body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(_STAMP)).to_bytes(4)
