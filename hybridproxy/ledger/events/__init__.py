"""The events that change a hot table's part of the ledger, in one module for each job.

They change records in place, so a `Need` or a `Trim` that holds one sees what has happened since.
"""

from hybridproxy.ledger.events.base import Event, ImpossibleEventError, RangeEvent
from hybridproxy.ledger.events.choices import EmptinessAccepted, HotRowsAccepted, RecordOpened
from hybridproxy.ledger.events.exports import (
    CaughtUp,
    ColdRowsDeleted,
    CopiesAdded,
    CopiesRecounted,
    CopiesRemoved,
    LateRowsCarried,
    LateRowsMerged,
    MergesAbandoned,
    MirrorRepaired,
    RowsGainedFromOthers,
    RowsHandedBack,
    RowsHandedOver,
)
from hybridproxy.ledger.events.findings import (
    ConflictSeen,
    MirrorRehashed,
    NothingWasTrimmed,
    PartsConfirmed,
    RangeConfirmed,
    RangeReappeared,
    RangeVanished,
    RestoreRuledOut,
)
from hybridproxy.ledger.events.hot_table import (
    MergeSettingsNoted,
    PartitionKeyRespelled,
    PartLifetimesNoted,
    TablesSeen,
)
from hybridproxy.ledger.events.trims import (
    MirrorFoundLacking,
    PartsRenamed,
    RangeTrimmed,
    TrimBegun,
    TrimEnded,
    TrimLeftRows,
    TrimLeftUnclear,
    TrimMadeFinal,
    TrimRevoked,
    TrimSent,
    TrimSessionOpened,
)
from hybridproxy.ledger.events.way_back import RowsStaged, StagingDropped, StagingPlanned

__all__ = [
    "CaughtUp",
    "ColdRowsDeleted",
    "ConflictSeen",
    "CopiesAdded",
    "CopiesRecounted",
    "CopiesRemoved",
    "EmptinessAccepted",
    "Event",
    "HotRowsAccepted",
    "ImpossibleEventError",
    "LateRowsCarried",
    "LateRowsMerged",
    "MergeSettingsNoted",
    "MergesAbandoned",
    "MirrorFoundLacking",
    "MirrorRehashed",
    "MirrorRepaired",
    "NothingWasTrimmed",
    "PartLifetimesNoted",
    "PartitionKeyRespelled",
    "PartsConfirmed",
    "PartsRenamed",
    "RangeConfirmed",
    "RangeEvent",
    "RangeReappeared",
    "RangeTrimmed",
    "RangeVanished",
    "RecordOpened",
    "RestoreRuledOut",
    "RowsGainedFromOthers",
    "RowsHandedBack",
    "RowsHandedOver",
    "RowsStaged",
    "StagingDropped",
    "StagingPlanned",
    "TablesSeen",
    "TrimBegun",
    "TrimEnded",
    "TrimLeftRows",
    "TrimLeftUnclear",
    "TrimMadeFinal",
    "TrimRevoked",
    "TrimSent",
    "TrimSessionOpened",
]
