//! All that an endpoint keeps for each rank that it has contacted.

mod admission;
mod backlog;
mod inquiry;
mod op;
mod ordering;
mod recall;
mod replies;
mod state;
mod table;
mod waiting;

pub use self::inquiry::{AWAITS_ENTRY, Open};
pub use self::op::{Op, Work};
pub use self::replies::Reply;
pub use self::state::Peer;
pub use self::table::Peers;
pub use self::waiting::is_brief;
