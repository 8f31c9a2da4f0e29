from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hello(_message.Message):
    __slots__ = ("protocol", "attach", "arena")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    ARENA_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    attach: Attach
    arena: int
    def __init__(self, protocol: _Optional[int] = ..., attach: _Optional[_Union[Attach, _Mapping]] = ..., arena: _Optional[int] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("run", "rank")
    RUN_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    run: str
    rank: int
    def __init__(self, run: _Optional[str] = ..., rank: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("protocol", "version", "session", "store", "largest_shard", "arena", "object_settings")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    LARGEST_SHARD_FIELD_NUMBER: _ClassVar[int]
    ARENA_FIELD_NUMBER: _ClassVar[int]
    OBJECT_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    session: str
    store: bytes
    largest_shard: int
    arena: int
    object_settings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., session: _Optional[str] = ..., store: _Optional[bytes] = ..., largest_shard: _Optional[int] = ..., arena: _Optional[int] = ..., object_settings: _Optional[_Iterable[str]] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("offset", "size")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    size: int
    def __init__(self, offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("session", "launch", "parts", "timeout", "policy", "saves", "parts_here")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    PARTS_HERE_FIELD_NUMBER: _ClassVar[int]
    session: str
    launch: str
    parts: int
    timeout: float
    policy: bytes
    saves: int
    parts_here: int
    def __init__(self, session: _Optional[str] = ..., launch: _Optional[str] = ..., parts: _Optional[int] = ..., timeout: _Optional[float] = ..., policy: _Optional[bytes] = ..., saves: _Optional[int] = ..., parts_here: _Optional[int] = ...) -> None: ...

class OpenResponse(_message.Message):
    __slots__ = ("launch", "found")
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    launch: str
    found: bool
    def __init__(self, launch: _Optional[str] = ..., found: bool = ...) -> None: ...

class ReserveRequest(_message.Message):
    __slots__ = ("session", "save", "first", "sizes", "hold")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    session: str
    save: int
    first: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    hold: bool
    def __init__(self, session: _Optional[str] = ..., save: _Optional[int] = ..., first: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., hold: bool = ...) -> None: ...

class ReserveResponse(_message.Message):
    __slots__ = ("slots", "live", "failed", "progress", "stopping", "top")
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    live: _containers.RepeatedScalarFieldContainer[int]
    failed: bool
    progress: int
    stopping: bool
    top: int
    def __init__(self, slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., live: _Optional[_Iterable[int]] = ..., failed: bool = ..., progress: _Optional[int] = ..., stopping: bool = ..., top: _Optional[int] = ...) -> None: ...

class StageRequest(_message.Message):
    __slots__ = ("session", "save", "contents", "filled", "closing")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    FILLED_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    session: str
    save: int
    contents: Contents
    filled: _containers.RepeatedScalarFieldContainer[int]
    closing: Closing
    def __init__(self, session: _Optional[str] = ..., save: _Optional[int] = ..., contents: _Optional[_Union[Contents, _Mapping]] = ..., filled: _Optional[_Iterable[int]] = ..., closing: _Optional[_Union[Closing, _Mapping]] = ...) -> None: ...

class Contents(_message.Message):
    __slots__ = ("part", "shards", "header", "restore_bytes")
    PART_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    RESTORE_BYTES_FIELD_NUMBER: _ClassVar[int]
    part: bytes
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    header: bytes
    restore_bytes: int
    def __init__(self, part: _Optional[bytes] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., header: _Optional[bytes] = ..., restore_bytes: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("dtype", "index", "checked_start", "checked_stop")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    CHECKED_START_FIELD_NUMBER: _ClassVar[int]
    CHECKED_STOP_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    index: int
    checked_start: int
    checked_stop: int
    def __init__(self, dtype: _Optional[str] = ..., index: _Optional[int] = ..., checked_start: _Optional[int] = ..., checked_stop: _Optional[int] = ...) -> None: ...

class Closing(_message.Message):
    __slots__ = ("fingerprints",)
    FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    fingerprints: bytes
    def __init__(self, fingerprints: _Optional[bytes] = ...) -> None: ...

class StageResponse(_message.Message):
    __slots__ = ("backlog",)
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    backlog: bool
    def __init__(self, backlog: bool = ...) -> None: ...

class AbortRequest(_message.Message):
    __slots__ = ("session", "save", "reason", "hold")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    session: str
    save: int
    reason: str
    hold: bool
    def __init__(self, session: _Optional[str] = ..., save: _Optional[int] = ..., reason: _Optional[str] = ..., hold: bool = ...) -> None: ...

class AbortResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PollRequest(_message.Message):
    __slots__ = ("session", "unknown_from", "notices_seen")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FROM_FIELD_NUMBER: _ClassVar[int]
    NOTICES_SEEN_FIELD_NUMBER: _ClassVar[int]
    session: str
    unknown_from: int
    notices_seen: int
    def __init__(self, session: _Optional[str] = ..., unknown_from: _Optional[int] = ..., notices_seen: _Optional[int] = ...) -> None: ...

class PollResponse(_message.Message):
    __slots__ = ("outcomes", "notices", "progress", "tidying", "settling", "hold_ahead", "live", "top", "parts_here")
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    TIDYING_FIELD_NUMBER: _ClassVar[int]
    SETTLING_FIELD_NUMBER: _ClassVar[int]
    HOLD_AHEAD_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    PARTS_HERE_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[Outcome]
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    progress: int
    tidying: bool
    settling: bool
    hold_ahead: str
    live: _containers.RepeatedScalarFieldContainer[int]
    top: int
    parts_here: int
    def __init__(self, outcomes: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ..., notices: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ..., progress: _Optional[int] = ..., tidying: bool = ..., settling: bool = ..., hold_ahead: _Optional[str] = ..., live: _Optional[_Iterable[int]] = ..., top: _Optional[int] = ..., parts_here: _Optional[int] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("save", "commit", "failure", "held", "written_bytes", "reused_bytes")
    SAVE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    REUSED_BYTES_FIELD_NUMBER: _ClassVar[int]
    save: int
    commit: bytes
    failure: str
    held: bool
    written_bytes: int
    reused_bytes: int
    def __init__(self, save: _Optional[int] = ..., commit: _Optional[bytes] = ..., failure: _Optional[str] = ..., held: bool = ..., written_bytes: _Optional[int] = ..., reused_bytes: _Optional[int] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("text", "error")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    text: str
    error: bool
    def __init__(self, text: _Optional[str] = ..., error: bool = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("session", "number", "snapshot", "metrics")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    session: str
    number: int
    snapshot: str
    metrics: bytes
    def __init__(self, session: _Optional[str] = ..., number: _Optional[int] = ..., snapshot: _Optional[str] = ..., metrics: _Optional[bytes] = ...) -> None: ...

class ReportResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WarmRequest(_message.Message):
    __slots__ = ("session", "sizes")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    session: str
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, session: _Optional[str] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class WarmResponse(_message.Message):
    __slots__ = ("slots", "more")
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    more: bool
    def __init__(self, slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., more: bool = ...) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ("session", "digests", "cached_bytes")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    session: str
    digests: _containers.RepeatedScalarFieldContainer[str]
    cached_bytes: int
    def __init__(self, session: _Optional[str] = ..., digests: _Optional[_Iterable[str]] = ..., cached_bytes: _Optional[int] = ...) -> None: ...

class LocateResponse(_message.Message):
    __slots__ = ("places", "shared")
    PLACES_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[Place]
    shared: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ..., shared: _Optional[_Iterable[str]] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("digest", "arena", "offset")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ARENA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    digest: str
    arena: int
    offset: int
    def __init__(self, digest: _Optional[str] = ..., arena: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("session", "key", "offset", "chunk_bytes", "digests", "lengths")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CHUNK_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    session: str
    key: str
    offset: int
    chunk_bytes: int
    digests: _containers.RepeatedScalarFieldContainer[str]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, session: _Optional[str] = ..., key: _Optional[str] = ..., offset: _Optional[int] = ..., chunk_bytes: _Optional[int] = ..., digests: _Optional[_Iterable[str]] = ..., lengths: _Optional[_Iterable[int]] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("places",)
    PLACES_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[Place]
    def __init__(self, places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("session", "digests")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    session: str
    digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, session: _Optional[str] = ..., digests: _Optional[_Iterable[str]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SurveyRequest(_message.Message):
    __slots__ = ("session", "launches", "world_size")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    LAUNCHES_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    session: str
    launches: _containers.RepeatedScalarFieldContainer[str]
    world_size: int
    def __init__(self, session: _Optional[str] = ..., launches: _Optional[_Iterable[str]] = ..., world_size: _Optional[int] = ...) -> None: ...

class SurveyResponse(_message.Message):
    __slots__ = ("offers",)
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    offers: _containers.RepeatedCompositeFieldContainer[Offer]
    def __init__(self, offers: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("commit", "holders", "committed", "passed")
    class PassedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    PASSED_FIELD_NUMBER: _ClassVar[int]
    commit: bytes
    holders: _containers.RepeatedCompositeFieldContainer[Holder]
    committed: bool
    passed: _containers.ScalarMap[str, str]
    def __init__(self, commit: _Optional[bytes] = ..., holders: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ..., committed: bool = ..., passed: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("card", "ranks")
    CARD_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    card: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, card: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class ChooseRequest(_message.Message):
    __slots__ = ("session", "offer")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    session: str
    offer: Offer
    def __init__(self, session: _Optional[str] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ...) -> None: ...

class ChooseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("session", "key", "offset", "length")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    session: str
    key: str
    offset: int
    length: int
    def __init__(self, session: _Optional[str] = ..., key: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ("session", "save", "hurried")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    HURRIED_FIELD_NUMBER: _ClassVar[int]
    session: str
    save: int
    hurried: bool
    def __init__(self, session: _Optional[str] = ..., save: _Optional[int] = ..., hurried: bool = ...) -> None: ...

class FlushResponse(_message.Message):
    __slots__ = ("done", "failure")
    DONE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    done: bool
    failure: str
    def __init__(self, done: bool = ..., failure: _Optional[str] = ...) -> None: ...

class CloseRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class CloseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("pid", "version", "store", "private", "draining", "uptime_seconds", "budget_bytes", "slot_bytes", "busy_bytes", "written_bytes", "reused_bytes", "fetched_bytes", "cached_bytes", "commits", "failures", "clients", "saves", "holds", "held_bytes", "scratch_bytes", "held", "sent_bytes", "received_bytes", "runs")
    PID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SLOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUSY_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    REUSED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FETCHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCRATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    pid: int
    version: str
    store: str
    private: bool
    draining: bool
    uptime_seconds: float
    budget_bytes: int
    slot_bytes: int
    busy_bytes: int
    written_bytes: int
    reused_bytes: int
    fetched_bytes: int
    cached_bytes: int
    commits: int
    failures: int
    clients: _containers.RepeatedCompositeFieldContainer[ClientStatus]
    saves: _containers.RepeatedCompositeFieldContainer[SaveStatus]
    holds: _containers.RepeatedCompositeFieldContainer[HoldStatus]
    held_bytes: int
    scratch_bytes: int
    held: int
    sent_bytes: int
    received_bytes: int
    runs: _containers.RepeatedCompositeFieldContainer[RunStatus]
    def __init__(self, pid: _Optional[int] = ..., version: _Optional[str] = ..., store: _Optional[str] = ..., private: bool = ..., draining: bool = ..., uptime_seconds: _Optional[float] = ..., budget_bytes: _Optional[int] = ..., slot_bytes: _Optional[int] = ..., busy_bytes: _Optional[int] = ..., written_bytes: _Optional[int] = ..., reused_bytes: _Optional[int] = ..., fetched_bytes: _Optional[int] = ..., cached_bytes: _Optional[int] = ..., commits: _Optional[int] = ..., failures: _Optional[int] = ..., clients: _Optional[_Iterable[_Union[ClientStatus, _Mapping]]] = ..., saves: _Optional[_Iterable[_Union[SaveStatus, _Mapping]]] = ..., holds: _Optional[_Iterable[_Union[HoldStatus, _Mapping]]] = ..., held_bytes: _Optional[int] = ..., scratch_bytes: _Optional[int] = ..., held: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., received_bytes: _Optional[int] = ..., runs: _Optional[_Iterable[_Union[RunStatus, _Mapping]]] = ...) -> None: ...

class RunStatus(_message.Message):
    __slots__ = ("run", "last_commit", "idle_seconds", "closed")
    RUN_FIELD_NUMBER: _ClassVar[int]
    LAST_COMMIT_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    run: str
    last_commit: LastCommit
    idle_seconds: float
    closed: bool
    def __init__(self, run: _Optional[str] = ..., last_commit: _Optional[_Union[LastCommit, _Mapping]] = ..., idle_seconds: _Optional[float] = ..., closed: bool = ...) -> None: ...

class LastCommit(_message.Message):
    __slots__ = ("id", "step", "time", "seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    step: int
    time: str
    seconds: float
    def __init__(self, id: _Optional[str] = ..., step: _Optional[int] = ..., time: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class HoldStatus(_message.Message):
    __slots__ = ("run", "id", "step", "age_seconds", "ranks", "copies", "memory_bytes", "scratch_bytes", "committed")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCRATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    run: str
    id: str
    step: int
    age_seconds: float
    ranks: _containers.RepeatedScalarFieldContainer[int]
    copies: _containers.RepeatedScalarFieldContainer[int]
    memory_bytes: int
    scratch_bytes: int
    committed: bool
    def __init__(self, run: _Optional[str] = ..., id: _Optional[str] = ..., step: _Optional[int] = ..., age_seconds: _Optional[float] = ..., ranks: _Optional[_Iterable[int]] = ..., copies: _Optional[_Iterable[int]] = ..., memory_bytes: _Optional[int] = ..., scratch_bytes: _Optional[int] = ..., committed: bool = ...) -> None: ...

class ClientStatus(_message.Message):
    __slots__ = ("run", "rank", "pid")
    RUN_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    run: str
    rank: int
    pid: int
    def __init__(self, run: _Optional[str] = ..., rank: _Optional[int] = ..., pid: _Optional[int] = ...) -> None: ...

class SaveStatus(_message.Message):
    __slots__ = ("run", "id", "step", "age_seconds", "bytes", "durable_bytes", "awaited")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    DURABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    run: str
    id: str
    step: int
    age_seconds: float
    bytes: int
    durable_bytes: int
    awaited: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, run: _Optional[str] = ..., id: _Optional[str] = ..., step: _Optional[int] = ..., age_seconds: _Optional[float] = ..., bytes: _Optional[int] = ..., durable_bytes: _Optional[int] = ..., awaited: _Optional[_Iterable[int]] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
