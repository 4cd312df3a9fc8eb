//! All that an endpoint keeps for each rank that it has contacted.

mod admission;
mod op;
mod ordering;
mod replies;
mod state;
mod table;

pub use self::op::{Op, Work};
pub use self::replies::Reply;
pub use self::state::Peer;
pub use self::table::Peers;
