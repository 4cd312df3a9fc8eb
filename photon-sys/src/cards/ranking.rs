//! A host's cards in order, with the reasons, for people.

use super::route::{Route, best_first};
use super::{Card, Host, Seat};

/// A card in its place.
#[derive(Clone, Debug)]
pub struct Ranked {
    /// The card.
    pub card: Card,
    /// From 1, and the same for cards that take turns. An unusable card has none.
    pub place: Option<usize>,
    /// Why it is there.
    pub reason: String,
}

impl Host {
    /// Every card, as this rank would order them in a job on hosts like this one. It loads libfabric.
    pub fn ranking(mut self) -> Vec<Ranked> {
        let offer = self.offer();
        self.load(false);
        let routes = self.routes(&[&offer].into());
        let (mut ranking, mut place) = (Vec::<Ranked>::new(), 0);
        for route in &routes {
            let own = best_first(self.cards.iter(), route.kind);
            let mut order = route.cards(&own, Seat::ALONE, 0);
            let Some(&first) = order.first() else { continue };
            let seats = (0..own.len()).map(|rank| Seat { rank, ranks: own.len(), ..Seat::ALONE });
            let in_turn: Vec<_> = seats
                .flat_map(|seat| (0..route.equal_subnets()).map(move |endpoint| (seat, endpoint)))
                .map(|(seat, endpoint)| route.cards(&own, seat, endpoint)[0])
                .collect();
            let rest: Vec<_> = own.iter().filter(|card| !order.contains(card)).collect();
            order.extend(rest);
            order.sort_by_key(|card| !in_turn.contains(card));
            for card in order {
                let takes_turns = in_turn.contains(&card);
                place += usize::from(card == first || !takes_turns);
                let reason = match route.kind == routes[0].kind {
                    _ if card == first => among_kinds(route, &routes),
                    _ if !takes_turns => within_kind(card, first),
                    false => format!("as good as {first}"),
                    true if card.subnet.widening() == first.subnet.widening() => {
                        format!("as good as {first}: ranks and endpoints take turns")
                    }
                    true => format!("as good as {first}, in another subnet: endpoints take turns"),
                };
                ranking.push(Ranked { card: card.clone(), place: Some(place), reason });
            }
        }
        let mut seen = std::collections::BTreeSet::new();
        let detours =
            self.cards.iter().filter(|card| card.is_usable() && self.is_detour(card.kind));
        for card in detours.filter(|&card| seen.insert(&card.name)) {
            let reason = "the verbs backend drives its port directly".to_owned();
            ranking.push(Ranked { card: card.clone(), place: None, reason });
        }
        let unusable = |card: &Card| {
            Some(Ranked { card: card.clone(), place: None, reason: card.problem.clone()? })
        };
        ranking.extend(self.cards.iter().filter_map(unusable));
        ranking
    }
}

/// Why `route` is where it is among `routes`.
fn among_kinds(route: &Route, routes: &[Route]) -> String {
    let best = &routes[0];
    let name = |it: &Route| format!("{} through {}", it.kind, it.kind.backend());
    let (ours, theirs) = (route.worth(), best.worth());
    match routes.len() {
        _ if route.kind == best.kind && ours.0 => "chosen: a setting names it".to_owned(),
        1 => "chosen: the best card of the only kind of network".to_owned(),
        _ if route.kind == best.kind => "chosen: the best card of the best network".to_owned(),
        _ if ours.0 != theirs.0 => "a setting names another card".to_owned(),
        _ if ours.2 < theirs.2 => format!("{} is a better kind of network", name(best)),
        _ if ours.3 < theirs.3 => format!("{} is faster", name(best)),
        _ => format!("{} is as fast, and is preferred", name(best)),
    }
}

/// Why `card` comes after `first`, which is of its kind.
fn within_kind(card: &Card, first: &Card) -> String {
    let (ours, theirs) = (card.merit, first.merit);
    let reason = match () {
        () if ours.reach < theirs.reach => "less likely to reach other hosts than",
        () if ours.megabits < theirs.megabits => "slower than",
        () if ours.alike < theirs.alike => "of a rarer model than",
        () if card.name == first.name => "a second address of",
        () if card.subnet.widening() != first.subnet.widening() => "in another subnet than",
        () if card.distance > first.distance => "farther from these CPUs than",
        () => "no better than",
    };
    format!("{reason} {first}")
}
