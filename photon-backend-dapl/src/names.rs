//! Readable names for DAT's events and codes. The layout test checks each against the headers.

use photon_core::backend::{DeviceEvent, DeviceEventKind as Kind};
use photon_core::{Error, ErrorKind, make};
use photon_sys::send_queue::Operation;

use crate::dat::abi::{self, Event};

/// Names without their `DAT_`, in runs of consecutive numbers: the first number, the step, a
/// common prefix, and the names.
type Table = &'static [(u32, u32, &'static str, &'static str)];

const EVENTS: Table = &[
    (1, 1, "", "DTO_COMPLETION_EVENT"),
    (0x1001, 1, "", "RMR_BIND_COMPLETION_EVENT"),
    (0x2001, 1, "", "CONNECTION_REQUEST_EVENT"),
    (
        0x4001,
        1,
        "CONNECTION_EVENT_",
        "ESTABLISHED PEER_REJECTED NON_PEER_REJECTED ACCEPT_COMPLETION_ERROR DISCONNECTED BROKEN \
         TIMED_OUT UNREACHABLE",
    ),
    (
        0x8001,
        1,
        "ASYNC_ERROR_",
        "EVD_OVERFLOW IA_CATASTROPHIC EP_BROKEN TIMED_OUT PROVIDER_INTERNAL_ERROR",
    ),
    (0x8101, 1, "HA_", "DOWN_TO_1 UP_TO_MULTI_PATH"),
    (0x1_0001, 1, "", "SOFTWARE_EVENT"),
    (0x2_0000, 1, "", "EXTENSION_EVENT"),
    (
        0x4_0000,
        1,
        "IB_",
        "DTO_EVENT UD_CONNECTION_REQUEST_EVENT UD_CONNECTION_EVENT_ESTABLISHED \
         UD_CONNECTION_REJECT_EVENT UD_CONNECTION_ERROR_EVENT COLLECTIVE_EVENT",
    ),
];

const EXTENSIONS: Table = &[
    (
        0,
        1,
        "IB_",
        "FETCH_AND_ADD CMP_AND_SWAP RDMA_WRITE_IMMED RDMA_WRITE_IMMED_DATA RECV_IMMED_DATA",
    ),
    (
        5,
        1,
        "IB_UD_",
        "CONNECT_REQUEST REMOTE_AH PASSIVE_REMOTE_AH SEND RECV CONNECT_REJECT CONNECT_ERROR",
    ),
    (
        12,
        1,
        "IB_COLLECTIVE_",
        "CREATE_STATUS CREATE_DATA CLOCK_SET_STATUS SCATTER_STATUS SCATTERV_STATUS GATHER_STATUS \
         GATHERV_STATUS ALLGATHER_STATUS ALLGATHERV_STATUS ALLTOALL_STATUS ALLTOALLV_STATUS \
         REDUCE_STATUS ALLREDUCE_STATUS REDUCE_SCATTER_STATUS SCAN_STATUS BROADCAST_STATUS \
         BARRIER_STATUS",
    ),
];

const EXTENSION_STATUSES: Table = &[(0, 1, "", "OP_SUCCESS IB_OP_ERR IB_COLL_COMP_ERR")];

const TRANSFER_STATUSES: Table = &[
    (0, 1, "DTO_", "SUCCESS"),
    (
        1,
        1,
        "DTO_ERR_",
        "FLUSHED LOCAL_LENGTH LOCAL_EP LOCAL_PROTECTION BAD_RESPONSE REMOTE_ACCESS REMOTE_RESPONDER \
         TRANSPORT RECEIVER_NOT_READY PARTIAL_PACKET",
    ),
    (11, 1, "", "RMR_OPERATION_FAILED DTO_ERR_LOCAL_MM_ERROR"),
];

const RETURN_CODES: Table = &[
    (
        0x1_0000,
        0x1_0000,
        "",
        "ABORT CONN_QUAL_IN_USE INSUFFICIENT_RESOURCES INTERNAL_ERROR INVALID_HANDLE \
         INVALID_PARAMETER INVALID_STATE LENGTH_ERROR MODEL_NOT_SUPPORTED PROVIDER_NOT_FOUND \
         PRIVILEGES_VIOLATION PROTECTION_VIOLATION QUEUE_EMPTY QUEUE_FULL TIMEOUT_EXPIRED \
         PROVIDER_ALREADY_REGISTERED PROVIDER_IN_USE INVALID_ADDRESS INTERRUPTED_CALL \
         CONN_QUAL_UNAVAILABLE RESERVED_LMR PORT_IN_USE COMM_NOT_SUPPORTED",
    ),
    (0x1000_0000, 1, "", "IB_ERR"),
    (abi::NOT_IMPLEMENTED, 1, "", "NOT_IMPLEMENTED"),
];

const COUNTERS: Table = &[(
    0,
    1,
    "",
    "PZ_CREATE PZ_FREE LMR_CREATE LMR_FREE RMR_CREATE RMR_FREE PSP_CREATE PSP_CREATE_ANY PSP_FREE \
     RSP_CREATE RSP_FREE EVD_CREATE EVD_FREE EP_CREATE EP_FREE SRQ_CREATE SRQ_FREE SP_CR \
     SP_CR_ACCEPTED SP_CR_REJECTED MEM_ALLOC MEM_ALLOC_DATA MEM_FREE ASYNC_ERROR ASYNC_QP_ERROR \
     ASYNC_CQ_ERROR",
)];

fn entries(table: Table) -> impl Iterator<Item = (String, u32)> {
    table.iter().flat_map(|&(first, step, prefix, names)| {
        names
            .split_whitespace()
            .zip(0..)
            .map(move |(name, n)| (format!("{prefix}{name}"), first + n * step))
    })
}

fn find(table: Table, number: u32) -> Option<String> {
    entries(table).find_map(|(name, known)| (known == number).then_some(name))
}

fn name(table: Table, what: &str, number: u32) -> String {
    find(table, number)
        .map_or_else(|| format!("unknown {what} {number:#x}"), |name| format!("DAT_{name}"))
}

/// Every name as C spells it, with its number.
#[cfg(test)]
pub(crate) fn numbered() -> impl Iterator<Item = (String, u32)> {
    let tables = [EVENTS, EXTENSIONS, EXTENSION_STATUSES, TRANSFER_STATUSES, RETURN_CODES];
    let names =
        tables.into_iter().flat_map(entries).map(|(name, number)| (format!("DAT_{name}"), number));
    names.chain(counters().map(|(name, number)| (format!("DCNT_IA_{name}"), number)))
}

/// The names and numbers of an adapter's counters of objects and errors.
pub(crate) fn counters() -> impl Iterator<Item = (String, u32)> {
    entries(COUNTERS)
}

pub(crate) fn return_code(kind: u32) -> Option<String> {
    find(RETURN_CODES, kind)
}

/// The name of `event`, and what its extension data says.
pub(crate) fn describe(event: &Event) -> String {
    let (named, data) = (name(EVENTS, "event", event.number), &event.extension);
    if !(abi::IB_TRANSFER_EVENT..=abi::IB_COLLECTIVE_EVENT).contains(&event.number) {
        return named;
    }
    // A transfer's extension data holds the transfer's own status.
    let statuses =
        if event.number == abi::IB_TRANSFER_EVENT { TRANSFER_STATUSES } else { EXTENSION_STATUSES };
    let (kind, status) =
        (name(EXTENSIONS, "extension", data.kind), name(statuses, "status", data.status));
    let detail = match (event.number, data.kind) {
        (abi::IB_COLLECTIVE_EVENT, _) => {
            format!(", group {:#x}, context {:#x}", data.group, data.group_context)
        }
        (_, abi::IMMEDIATE_DATA | abi::MESSAGE_IMMEDIATE_DATA) => {
            format!(", immediate {:#x}", data.immediate)
        }
        _ => String::new(),
    };
    format!("{named} ({kind}, {status}{detail})")
}

/// An event of `adapter` that belongs to no operation and no connection.
pub(crate) fn device_event(event: &Event, adapter: &str) -> DeviceEvent {
    let (kind, meaning) = match event.number {
        0x8001 => (Kind::CompletionQueueError, ": a dispatcher overran"),
        0x8002 => {
            (Kind::DeviceFatal, ": the device failed, or its port went down or changed its address")
        }
        0x8003 | 0x8004 => {
            (Kind::QueuePairError, ": a connection or a shared receive queue failed")
        }
        0x8005 => (Kind::DeviceFatal, ": the provider failed"),
        0x8101 => (Kind::PortDown, ": one path is left"),
        0x8102 => (Kind::PortUp, ": there are several paths again"),
        known if find(EVENTS, known).is_some() => (Kind::Notice, ""),
        _ => (Kind::Unknown, ""),
    };
    make::device_event(kind, event.number, format!("{adapter}: {}{meaning}", describe(event)))
}

/// The failure of `operation`, which completed with `status`.
pub(crate) fn transfer_error(
    operation: Operation,
    peer: usize,
    adapter: &str,
    status: u32,
) -> Error {
    let (kind, meaning) = match status {
        abi::FLUSHED => (ErrorKind::PeerLost, ": the connection had broken"),
        6 => (ErrorKind::InvalidKey, ": the peer has released that memory, or never exposed it"),
        8 | 9 => (ErrorKind::PeerLost, ": the peer has ended or the link is down"),
        _ => (ErrorKind::Transport, ""),
    };
    let (operation, status) = (operation.name(), name(TRANSFER_STATUSES, "status", status));
    Error::new(
        kind,
        format!("{operation} to rank {peer} on {adapter} failed with {status}{meaning}"),
    )
    .with_peer(peer)
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::dat::abi::Extension;

    fn event(number: u32, kind: u32, status: u32) -> Event {
        let extension = Extension {
            kind,
            status,
            immediate: 0xabc,
            group: 0x10,
            group_context: 7,
            ..Zeroable::zeroed()
        };
        Event { number, extension, ..Zeroable::zeroed() }
    }

    #[test]
    fn extension_events_are_decoded_with_their_data() {
        assert_eq!(
            describe(&event(0x4_0005, 28, 2)),
            "DAT_IB_COLLECTIVE_EVENT (DAT_IB_COLLECTIVE_BARRIER_STATUS, DAT_IB_COLL_COMP_ERR, \
             group 0x10, context 0x7)"
        );
        assert_eq!(
            describe(&event(0x4_0000, 3, 0)),
            "DAT_IB_DTO_EVENT (DAT_IB_RDMA_WRITE_IMMED_DATA, DAT_DTO_SUCCESS, immediate 0xabc)"
        );
        assert!(
            describe(&event(0x4_0003, 99, 1)).contains("unknown extension 0x63, DAT_IB_OP_ERR")
        );
        assert_eq!(describe(&event(0x4005, 3, 0)), "DAT_CONNECTION_EVENT_DISCONNECTED");
    }

    #[test]
    fn every_event_has_a_kind_and_a_name_even_an_unknown_one() {
        let report = |number| device_event(&event(number, 0, 0), "ib0");
        assert!(entries(EVENTS).all(|(name, number)| {
            report(number).kind != Kind::Unknown && report(number).description.contains(&name)
        }));
        assert_eq!(report(0x8001).kind, Kind::CompletionQueueError);
        assert_eq!(
            report(0x4_0006),
            make::device_event(Kind::Unknown, 0x4_0006, "ib0: unknown event 0x40006")
        );
    }

    #[test]
    fn a_failed_transfer_names_the_peer_the_operation_and_the_status() {
        let error = transfer_error(Operation::FetchAdd, 2, "ib0", 6);
        assert_eq!((error.kind(), error.peer()), (ErrorKind::InvalidKey, Some(2)));
        let start = "a fetch-add to rank 2 on ib0 failed with DAT_DTO_ERR_REMOTE_ACCESS";
        assert!(error.to_string().starts_with(start), "{error}");
    }
}
