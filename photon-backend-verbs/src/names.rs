//! Readable names for libibverbs's numbers.

use photon_core::backend::{DeviceEvent, DeviceEventKind as Kind};
use photon_core::{Error, ErrorKind, make};
use photon_sys::send_queue::Operation;

/// What an asynchronous event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Device,
    Port,
    QueuePair,
}

/// Every `ibv_event_type`, by number.
const EVENTS: [(&str, Kind, Subject, &str); 20] = [
    ("CQ_ERR", Kind::CompletionQueueError, Subject::Device, "a completion queue failed or overran"),
    ("QP_FATAL", Kind::QueuePairError, Subject::QueuePair, "the queue pair failed"),
    ("QP_REQ_ERR", Kind::QueuePairError, Subject::QueuePair, "an invalid request arrived"),
    (
        "QP_ACCESS_ERR",
        Kind::QueuePairError,
        Subject::QueuePair,
        "a request named memory that it may not reach",
    ),
    ("COMM_EST", Kind::Notice, Subject::QueuePair, "the first packet arrived"),
    ("SQ_DRAINED", Kind::Notice, Subject::QueuePair, "the send queue is drained"),
    ("PATH_MIG", Kind::Notice, Subject::QueuePair, "the connection moved to its other path"),
    (
        "PATH_MIG_ERR",
        Kind::QueuePairError,
        Subject::QueuePair,
        "the connection could not move to its other path",
    ),
    ("DEVICE_FATAL", Kind::DeviceFatal, Subject::Device, "the device failed"),
    ("PORT_ACTIVE", Kind::PortUp, Subject::Port, "the port is up"),
    ("PORT_ERR", Kind::PortDown, Subject::Port, "the port is down"),
    ("LID_CHANGE", Kind::AddressChange, Subject::Port, "the LID changed"),
    ("PKEY_CHANGE", Kind::AddressChange, Subject::Port, "the partition keys changed"),
    ("SM_CHANGE", Kind::AddressChange, Subject::Port, "the subnet manager changed"),
    ("SRQ_ERR", Kind::ReceiveQueueError, Subject::Device, "a shared receive queue failed"),
    (
        "SRQ_LIMIT_REACHED",
        Kind::ReceiveQueueLimit,
        Subject::Device,
        "a shared receive queue ran low",
    ),
    (
        "QP_LAST_WQE_REACHED",
        Kind::Notice,
        Subject::QueuePair,
        "the closed queue pair takes no more receives",
    ),
    (
        "CLIENT_REREGISTER",
        Kind::AddressChange,
        Subject::Port,
        "the subnet manager asks clients to register again",
    ),
    ("GID_CHANGE", Kind::AddressChange, Subject::Port, "the GID table changed"),
    ("WQ_FATAL", Kind::QueuePairError, Subject::Device, "a work queue failed"),
];

pub(crate) fn subject(code: u32) -> Subject {
    EVENTS.get(code as usize).map_or(Subject::Device, |event| event.2)
}

/// The asynchronous event `code`, which happened at `place`.
pub(crate) fn device_event(code: u32, place: &str) -> DeviceEvent {
    match EVENTS.get(code as usize) {
        Some((name, kind, _, meaning)) => {
            make::device_event(*kind, code, format!("{place}: {meaning} (IBV_EVENT_{name})"))
        }
        None => make::device_event(
            Kind::Unknown,
            code,
            format!("{place}: unknown asynchronous event {code}"),
        ),
    }
}

/// The status of a request that was thrown away because another had failed.
pub(crate) const FLUSHED: u32 = 5;

/// The failure of `operation`, whose work completion had `status`.
pub(crate) fn completion_error(
    operation: Operation,
    peer: usize,
    device: &str,
    status: u32,
    vendor: u32,
) -> Error {
    use ErrorKind::{InvalidKey, PeerLost, Transport};
    let (kind, name, meaning) = match status {
        1 => (Transport, "LOC_LEN_ERR", "it is too long"),
        2 => (Transport, "LOC_QP_OP_ERR", "the device found the request inconsistent"),
        4 => (Transport, "LOC_PROT_ERR", "its local memory is not registered"),
        FLUSHED => (PeerLost, "WR_FLUSH_ERR", "the connection had broken"),
        7 => (Transport, "BAD_RESP_ERR", "the answer made no sense"),
        8 => (Transport, "LOC_ACCESS_ERR", "its local memory may not be written"),
        9 => (Transport, "REM_INV_REQ_ERR", "the peer's device found it invalid"),
        10 => {
            (InvalidKey, "REM_ACCESS_ERR", "the peer has released that memory, or never exposed it")
        }
        11 => (Transport, "REM_OP_ERR", "the peer's device could not carry it out"),
        12 => (
            PeerLost,
            "RETRY_EXC_ERR",
            "no retry was answered, so the peer has ended or the link is down",
        ),
        13 => (PeerLost, "RNR_RETRY_EXC_ERR", "the peer was never ready to receive"),
        16 => (Transport, "REM_ABORT_ERR", "the peer's device abandoned it"),
        19 => (Transport, "FATAL_ERR", "the device failed"),
        20 => (PeerLost, "RESP_TIMEOUT_ERR", "no answer came in time"),
        21 => (Transport, "GENERAL_ERR", "the device gives no reason"),
        _ => (
            Transport,
            "unknown",
            "the device gives a reason that reliable queue pairs do not have",
        ),
    };
    let operation = operation.name();
    let codes = format!("status {status}, {name}, vendor code {vendor:#x}");
    Error::new(kind, format!("{operation} to rank {peer} on {device} failed: {meaning} ({codes})"))
        .with_peer(peer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_event_has_a_kind_and_a_name_even_an_unknown_one() {
        let down = device_event(10, "mlx5_0:1");
        assert_eq!((down.kind, down.code), (Kind::PortDown, 10));
        assert_eq!(down.description, "mlx5_0:1: the port is down (IBV_EVENT_PORT_ERR)");
        assert!((0..20).all(|code| device_event(code, "a").kind != Kind::Unknown));
        let unknown = device_event(77, "mlx5_0");
        assert_eq!((unknown.kind, subject(77)), (Kind::Unknown, Subject::Device));
        assert_eq!(unknown.description, "mlx5_0: unknown asynchronous event 77");
    }

    #[cfg(feature = "verbs")]
    #[test]
    fn the_events_are_numbered_as_in_the_c_header() {
        macro_rules! numbered {
            ($($name:ident)*) => { [$((stringify!($name), ibverbs_sys::$name)),*] };
        }
        let header = numbered!(
            IBV_EVENT_CQ_ERR IBV_EVENT_QP_FATAL IBV_EVENT_QP_REQ_ERR IBV_EVENT_QP_ACCESS_ERR
            IBV_EVENT_COMM_EST IBV_EVENT_SQ_DRAINED IBV_EVENT_PATH_MIG IBV_EVENT_PATH_MIG_ERR
            IBV_EVENT_DEVICE_FATAL IBV_EVENT_PORT_ACTIVE IBV_EVENT_PORT_ERR IBV_EVENT_LID_CHANGE
            IBV_EVENT_PKEY_CHANGE IBV_EVENT_SM_CHANGE IBV_EVENT_SRQ_ERR IBV_EVENT_SRQ_LIMIT_REACHED
            IBV_EVENT_QP_LAST_WQE_REACHED IBV_EVENT_CLIENT_REREGISTER IBV_EVENT_GID_CHANGE
            IBV_EVENT_WQ_FATAL
        );
        for (name, code) in header {
            assert!(device_event(code, "a").description.ends_with(&format!("({name})")), "{name}");
        }
    }

    #[test]
    fn a_failed_completion_names_the_peer_the_operation_and_the_status() {
        let error = completion_error(Operation::Read, 3, "mlx5_0:1", 12, 0x81);
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(3)));
        let text = error.to_string();
        assert!(text.starts_with("a read to rank 3 on mlx5_0:1 failed"), "{text}");
        assert!(text.ends_with("(status 12, RETRY_EXC_ERR, vendor code 0x81)"), "{text}");
        assert!(
            completion_error(Operation::Write, 0, "a", 99, 0).to_string().contains("status 99")
        );
    }
}
