//! One rank's cards, what it tells the others of them, and its choice.

use std::collections::BTreeSet;

use photon_core::{Error, ErrorKind, Result, error};
use serde::{Deserialize, Serialize};

use super::route::{Entry, Route, best_first, entries};
use super::{Card, Kind, Reach};

/// libfabric's part of a host. Loading it is slow, so its cards are foreseen until one of them would win.
pub struct Libfabric {
    /// The cards that it should have.
    pub foreseen: Vec<Card>,
    /// Loads it, and lists those that it has. The argument says whether the job is on one host.
    pub list: Box<dyn FnOnce(bool) -> Result<Vec<Card>>>,
}

/// What a rank tells the others of its cards. It is the same for all ranks of a host.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Offer {
    /// A bit for each kind that it can use. With none it has no say, and will report for itself what is wrong.
    kinds: u16,
    entries: Vec<Entry>,
}

impl Offer {
    /// The kinds of those of its cards that may lead to other hosts.
    pub fn ways_out(&self) -> impl Iterator<Item = Kind> {
        self.entries.iter().filter(|it| it.merit.reach > Reach::Down).map(|it| it.kind)
    }
}

/// A rank's place on its host.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    /// Its index among the host's ranks.
    pub rank: usize,
    /// Their number.
    pub ranks: usize,
    /// The endpoints of each.
    pub endpoints: usize,
    /// Whether they are the whole job.
    pub one_host: bool,
}

impl Seat {
    /// The only rank of a host, in a job of several hosts.
    pub const ALONE: Self = Self { rank: 0, ranks: 1, endpoints: 1, one_host: false };
}

/// The cards that a rank may choose from.
pub struct Host {
    /// Those that are known for sure.
    pub(super) cards: Vec<Card>,
    /// The kinds that libfabric was expected to have.
    foreseen: u16,
    /// Until it is loaded.
    libfabric: Option<Libfabric>,
    /// Why backends have no cards.
    errors: Vec<Error>,
}

fn kinds<'a>(cards: impl Iterator<Item = &'a Card>) -> u16 {
    cards.filter(|card| card.is_usable()).fold(0, |kinds, card| kinds | card.kind.bit())
}

impl Host {
    /// A host with the cards of these `backends`, and perhaps with libfabric's.
    pub fn new(
        backends: impl IntoIterator<Item = Result<Vec<Card>>>,
        libfabric: Option<Libfabric>,
    ) -> Self {
        let foreseen = kinds(libfabric.iter().flat_map(|libfabric| &libfabric.foreseen));
        let mut host = Self { cards: Vec::new(), foreseen, libfabric, errors: Vec::new() };
        backends.into_iter().for_each(|listed| host.add(listed));
        host
    }

    fn add(&mut self, listed: Result<Vec<Card>>) {
        match listed {
            Ok(cards) => self.cards.extend(cards),
            Err(error) => self.errors.push(error),
        }
    }

    pub(super) fn load(&mut self, one_host: bool) {
        if let Some(libfabric) = self.libfabric.take() {
            self.add((libfabric.list)(one_host));
        }
    }

    /// Whether `kind` is libfabric's way to ports that the verbs backend has. That serves only to meet ranks which
    /// were built without verbs.
    pub(super) fn is_detour(&self, kind: Kind) -> bool {
        self.cards.iter().any(|card| card.kind.through_libfabric() == Some(kind))
    }

    /// What to tell the other ranks.
    pub fn offer(&self) -> Offer {
        let all = || self.cards.iter().chain(self.libfabric.iter().flat_map(|it| &it.foreseen));
        let listed = Kind::ALL.into_iter().filter(|&kind| !self.is_detour(kind));
        let entries = listed.flat_map(|kind| entries(&best_first(all(), kind))).collect();
        Offer { kinds: kinds(all()), entries }
    }

    /// The route on `kind` that all `offers` allow.
    fn route(&self, kind: Kind, offers: &BTreeSet<&Offer>) -> Option<Route> {
        let of_kind = |offer: &&Offer| {
            let own = Vec::from_iter(offer.entries.iter().copied().filter(|it| it.kind == kind));
            (!own.is_empty()).then_some(own)
        };
        let shared = offers.iter().all(|offer| offer.kinds == 0 || offer.kinds & kind.bit() != 0);
        let offered = || {
            let hosts = BTreeSet::from_iter(offers.iter().filter_map(of_kind));
            Route::new(kind, hosts.into_iter().collect())
        };
        if !kind.needs_libfabric() || self.libfabric.is_some() {
            return offered().filter(|_| shared);
        }
        // The ranks cannot confer again. Where libfabric differs from what was foreseen, it is taken to do so on all hosts.
        let own = || {
            let mut route = Route::new(kind, vec![entries(&best_first(self.cards.iter(), kind))])?;
            route.is_confirmed = false;
            Some(route)
        };
        match self.foreseen & kind.bit() != 0 {
            false if self.is_detour(kind) => None,
            false => own(),
            true if !shared => None,
            true if kind == Kind::Tcp => own().and(offered()),
            true => offered().and(own()),
        }
    }

    /// The routes that all `offers` allow, the best first.
    pub(super) fn routes(&self, offers: &BTreeSet<&Offer>) -> Vec<Route> {
        let mut routes: Vec<_> =
            Kind::ALL.into_iter().filter_map(|kind| self.route(kind, offers)).collect();
        routes.sort_by_key(|route| std::cmp::Reverse(route.worth()));
        routes
    }

    /// Chooses, given the offers of all ranks. For each endpoint it gives its own card, and then those that may
    /// serve it as further rails. Each place in these lists is in the same subnet on every rank.
    pub fn choose<'a>(
        &mut self,
        offers: impl IntoIterator<Item = &'a Offer>,
        seat: Seat,
    ) -> Result<Vec<Vec<Card>>> {
        let offers = BTreeSet::from_iter(offers);
        let best = |host: &Self, offers: &BTreeSet<&Offer>| {
            let is_here = |route: &Route| {
                host.libfabric.is_some() && route.kind.needs_libfabric()
                    || kinds(host.cards.iter()) & route.kind.bit() != 0
            };
            host.routes(offers).into_iter().find(is_here)
        };
        let mut route = best(self, &offers);
        if route.as_ref().is_none_or(|route| route.kind.needs_libfabric()) {
            self.load(seat.one_host);
            route = best(self, &offers);
        }
        if let Some(wrong) = self.errors.iter().find(|error| error.kind() == ErrorKind::Setting) {
            return Err(wrong.clone());
        }
        // With nothing in common each takes its own best. A RoCE card does reach Soft-RoCE, and init names any other difference.
        let route = route.or_else(|| best(self, &[&self.offer()].into()));
        let route = route.ok_or_else(|| self.nothing_works())?;
        let own = best_first(self.cards.iter(), route.kind);
        let cards = |endpoint| route.cards(&own, seat, endpoint).into_iter().cloned().collect();
        Ok((0..seat.endpoints).map(cards).collect())
    }

    /// libfabric comes last, and its error is the one that helps when nothing works.
    fn nothing_works(&self) -> Error {
        let problem = |card: &Card| Some(format!("{card}: {}", card.problem.as_ref()?));
        let problems = Vec::from_iter(self.cards.iter().filter_map(problem)).join(". ");
        match self.errors.last() {
            Some(error) if problems.is_empty() => error.clone(),
            Some(error) => error!(Unavailable, "{error}. No other card can be used. {problems}"),
            None => error!(Unavailable, "no card can be used. {problems}"),
        }
    }
}

/// The card that a backend takes among its `cards`, if it is opened with no word from other ranks.
pub fn first_choice(cards: Vec<Card>) -> Result<Card> {
    let mut host = Host::new([Ok(cards)], None);
    let offer = host.offer();
    Ok(host.choose([&offer], Seat::ALONE)?.swap_remove(0).swap_remove(0))
}
