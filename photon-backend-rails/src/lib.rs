//! Several cards of one kind as one backend.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.
//!
//! Each endpoint has a list of cards, its *rails*, and rail `k` talks to rail `k` of the peer. The first carries
//! rings, atomics, datagrams and all that is short, in its own order. The core cuts a long transfer into
//! *stripes*, and waits for their delivery before it announces them, so each may take the rail that has the least
//! to do. Without [`RAILS`] an endpoint gets its card's own port, and nothing is added to a post.

mod address;
mod backend;
mod lanes;
mod port;
mod registration;
mod stripes;
mod table;

use photon_core::Result;
use photon_core::backend::Backend;
use photon_sys::backend::Context;
use photon_sys::settings::{Kind, Setting, Settings, parse_size, wrong};

use crate::backend::{Rails, Seat};

/// The most rails of an endpoint.
pub const MAX_RAILS: usize = 8;

/// Transfers and registrations of up to so many bytes stay on the first rail.
const SHORT: usize = 64 << 10;

/// The setting that turns striping on.
pub const RAILS: Setting = Setting {
    name: "PHOTON_RAILS",
    default: "1",
    kind: Kind::Text,
    help: "over how many cards at most an endpoint stripes long transfers: 1 to 8, or all",
};

/// The most rails that the settings ask for.
pub fn wanted(settings: &Settings) -> Result<usize> {
    let text = settings.text(&RAILS).unwrap_or(RAILS.default);
    let count =
        if text.eq_ignore_ascii_case("all") { Some(MAX_RAILS as u64) } else { parse_size(text) };
    let count = count.filter(|count| (1..=MAX_RAILS as u64).contains(count));
    count.map(|count| count as usize).ok_or_else(|| {
        let choices = "a number from 1 to 8, or all. Cards are named in PHOTON_VERBS_DEVICE or \
                       PHOTON_FABRIC_INTERFACE";
        wrong(&RAILS, text, choices)
    })
}

/// Opens the first cards of each endpoint's list, as many as are [`wanted`], each of them once.
///
/// No list is empty. With more than one rail wanted, the cards' keys leave their second word 0.
pub fn open<Card: PartialEq>(
    context: &Context,
    lists: &[Vec<Card>],
    mut open_card: impl FnMut(&Card, &Context) -> Result<Box<dyn Backend>>,
) -> Result<Box<dyn Backend>> {
    let rails = wanted(&context.settings)?;
    // Each with the number of its ports.
    let mut cards: Vec<(&Card, usize)> = Vec::new();
    let mut seats = vec![Vec::new(); lists.len()];
    for (list, seats) in lists.iter().zip(&mut seats) {
        for wanted in list.iter().take(rails) {
            let card = cards.iter().position(|&(card, _)| card == wanted).unwrap_or_else(|| {
                cards.push((wanted, 0));
                cards.len() - 1
            });
            seats.push(Seat { card, port: cards[card].1 });
            cards[card].1 += 1;
        }
    }
    let open = |&(card, endpoints): &(&Card, usize)| {
        open_card(card, &Context { endpoints, ..context.clone() })
    };
    let mut cards = cards.iter().map(open).collect::<Result<Vec<_>>>()?;
    if rails == 1 && cards.len() == 1 {
        return Ok(cards.remove(0));
    }
    Ok(Box::new(Rails::new(cards, seats, rails > 1, context.timeout)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_is_read_as_people_type_it() {
        let read = |text| {
            let mut settings = Settings::default();
            settings.set(RAILS.name, text);
            wanted(&settings)
        };
        assert_eq!(["", "1", " 2 ", "\"4\"", "all", "ALL"].map(read), [1, 1, 2, 4, 8, 8].map(Ok));
        for text in ["0", "9", "-1", "1.5", "yes", "mlx5_0,mlx5_1"] {
            let error = read(text).unwrap_err().to_string();
            assert!(error.starts_with("PHOTON_RAILS is") && error.contains("or all"), "{error}");
        }
    }
}
