//! Links over a network. Records are built in a local mirror of the peer's ring area, and written
//! across in runs.

mod codes;
mod link;
mod mailbox;
mod port;
mod sender;
mod slabs;
mod staging;
mod windows;

pub use self::codes::{WriteKind, token};
pub use self::link::NetLink;
pub use self::port::{Net, NetworkSetup, News, Terms};
pub use self::staging::{SLOT_BYTES, Staged};
pub use self::windows::WINDOW_BYTES;
