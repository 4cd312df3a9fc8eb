//! Constructors of public types that only Photon's own crates may call. As methods they would be
//! offered to users with the types.

use crate::backend::{Attribute, DeviceEvent, DeviceEventKind};
use crate::collective::{self, Agreement, Group};
use crate::{Data, Event, Payload, Result};

/// An attribute that cannot change while the job runs.
pub fn fixed(name: &str, value: impl ToString) -> Attribute {
    Attribute { name: name.to_owned(), value: value.to_string(), settable: false }
}

/// An attribute that can.
pub fn settable(name: &str, value: impl ToString) -> Attribute {
    Attribute { settable: true, ..fixed(name, value) }
}

/// A device's news.
pub fn device_event(kind: DeviceEventKind, code: u32, text: impl Into<String>) -> DeviceEvent {
    DeviceEvent { kind, code, description: text.into() }
}

/// The end of an operation that the engine did not carry, with its id as a value and as bytes.
pub fn ending(peer: usize, id: Option<(u64, Option<Box<[u8]>>)>, result: Result<usize>) -> Event {
    let (id, bytes) = id.unzip();
    let id_bytes = bytes.flatten();
    match result {
        Ok(len) => Event::Local { peer, id: id.unwrap_or(0), id_bytes, len, value: 0 },
        Err(error) => Event::Failed { peer, id, id_bytes, error },
    }
}

/// The payload of these bytes.
pub fn payload(bytes: impl Into<Data>) -> Payload {
    Payload(bytes.into())
}

/// How many members a group has in a job of `size` ranks, and the place of `rank` among them.
pub fn place_in(group: &Group, rank: usize, size: usize) -> Result<(usize, usize)> {
    group.place(rank, size)
}

/// The ranks of a group's members, in a job of `size` ranks.
pub fn members(group: &Group, size: usize) -> Result<Vec<usize>> {
    collective::ranks(group, size)
}

/// What the result of an agreement says.
pub fn agreement(result: &[u8]) -> Agreement {
    Agreement::decode(result).0
}

/// The new group of those whom the result of an agreement leaves of `group`.
pub fn survivors(result: &[u8], group: &Group, size: usize) -> Result<Group> {
    Agreement::survivors(result, group, size)
}
