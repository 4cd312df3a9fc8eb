//! The chooser, on tables that describe real hosts.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use photon_core::{Result, error};
use rustix::thread::CpuSet;

use super::Kind::*;
use super::*;

/// A card on a NUMA node.
type Placed = (Card, usize);

fn card(kind: Kind, name: &str, gigabits: u32) -> Card {
    Card { merit: Merit { megabits: 1000 * gigabits, ..Merit::default() }, ..Card::new(kind, name) }
}

fn at(card: Card, subnet: &str) -> Card {
    let (address, bits) = subnet.split_once('/').unwrap();
    let address: std::net::IpAddr = address.parse().unwrap();
    let merit = Merit { ipv4: address.is_ipv4(), ..card.merit };
    Card { subnet: Subnet::Ip { address, bits: bits.parse().unwrap() }, merit, ..card }
}

fn infiniband(name: &str, gigabits: u32, manager: u16) -> Card {
    let subnet = Subnet::InfiniBand { prefix: 0xfe80 << 48, manager, partition: 0x7fff };
    Card { subnet, ..card(InfiniBand, name, gigabits) }
}

fn ethernet(host: usize, gigabits: u32) -> Card {
    at(card(Tcp, "eth0", gigabits), &format!("10.0.0.{}/16", host + 1))
}

fn management(host: usize) -> Card {
    at(card(Roce, "mlx5_0", 25), &format!("10.0.0.{}/16", host + 1))
}

/// A host of a job.
#[derive(Clone, Default)]
struct Table {
    /// What the kernel shows.
    cards: Vec<Placed>,
    /// The kinds for which its libfabric has no provider.
    lacks: Vec<Kind>,
    loads: Rc<Cell<usize>>,
}

impl Table {
    fn new(cards: impl IntoIterator<Item = Card>) -> Self {
        Self::placed(cards.into_iter().map(|card| (card, 0)))
    }

    fn placed(cards: impl IntoIterator<Item = Placed>) -> Self {
        Self { cards: cards.into_iter().collect(), ..Self::default() }
    }

    /// As a rank on `node` sees it, or one that is not bound.
    fn host(&self, node: Option<usize>) -> Host {
        let seen = |(card, own): &Placed| Card {
            distance: if node.is_none_or(|node| node == *own) { LOCAL } else { 32 },
            ..card.clone()
        };
        let (foreseen, direct): (Vec<_>, Vec<_>) =
            self.cards.iter().map(seen).partition(|card| card.kind.needs_libfabric());
        let (mut listed, loads) = (foreseen.clone(), self.loads.clone());
        listed.retain(|card| !self.lacks.contains(&card.kind));
        let list = Box::new(move |_| {
            loads.set(loads.get() + 1);
            if listed.is_empty() { Err(error!(Unavailable, "no libfabric")) } else { Ok(listed) }
        });
        Host::new([Ok(direct)], Some(Libfabric { foreseen, list }))
    }
}

/// For each rank of each host, the lists of its endpoints. `nodes` has the NUMA node of each rank of a host.
fn plans(
    hosts: &[Table],
    nodes: &[Option<usize>],
    endpoints: usize,
) -> Result<Vec<Vec<Vec<Card>>>> {
    let ranks = hosts.iter().flat_map(|host| nodes.iter().map(|&node| host.host(node)).enumerate());
    let mut ranks: Vec<_> = ranks.collect();
    let offers: Vec<_> = ranks.iter().map(|(_, host)| host.offer()).collect();
    assert!(offers.chunks(nodes.len()).all(|host| host.iter().all(|offer| *offer == host[0])));
    let seat = |rank| Seat { rank, ranks: nodes.len(), endpoints, one_host: hosts.len() == 1 };
    ranks.iter_mut().map(|(rank, host)| host.choose(&offers, seat(*rank))).collect()
}

/// The endpoints' own cards, with commas between ranks.
fn chosen(hosts: &[Table], nodes: &[Option<usize>], endpoints: usize) -> String {
    let of_rank =
        |plan: &Vec<Vec<Card>>| Vec::from_iter(plan.iter().map(|it| &*it[0].name)).join(" ");
    Vec::from_iter(plans(hosts, nodes, endpoints).unwrap().iter().map(of_rank)).join(", ")
}

/// The kind that all ranks take.
fn kind(hosts: &[Table]) -> Kind {
    let plans = plans(hosts, &[None], 1).unwrap();
    assert!(plans.iter().all(|plan| plan[0][0].kind == plans[0][0][0].kind), "{plans:?}");
    plans[0][0][0].kind
}

fn loads(hosts: &[Table]) -> usize {
    hosts.iter().map(|host| host.loads.get()).sum()
}

fn reasons(host: &Table, node: Option<usize>) -> Vec<String> {
    let line = |it: &Ranked| format!("{} {}: {}", it.place.unwrap_or(0), it.card.name, it.reason);
    host.host(node).ranking().iter().map(line).collect()
}

/// Two sockets with four cards each, and a RoCE port for management that is listed first.
fn eight_cards(host: usize) -> Table {
    let fast = (1..=8).map(|n| (infiniband(&format!("mlx5_{n}"), 400, 1), (n - 1) / 4));
    let others = [management(host), ethernet(host, 25), card(RxmInfiniBand, "mlx5_1", 400)];
    Table::placed(others.map(|card| (card, 0)).into_iter().chain(fast))
}

#[test]
fn eight_infiniband_cards_are_shared_out_by_nearness_and_libfabric_stays_unloaded() {
    let hosts = [eight_cards(0), eight_cards(1)];
    let on_each = |cards: &str| {
        let host = cards.split(',').map(|n| format!("mlx5_{n}")).collect::<Vec<_>>().join(", ");
        format!("{host}, {host}")
    };
    assert_eq!(chosen(&hosts, &[None; 8], 1), on_each("1,2,3,4,5,6,7,8"));
    assert_eq!(chosen(&hosts, &[0, 0, 0, 0, 1, 1, 1, 1].map(Some), 1), on_each("1,2,3,4,6,7,8,5"));
    assert_eq!(chosen(&hosts, &[0, 1, 0, 1, 0, 1, 0, 1].map(Some), 1), on_each("1,6,3,8,2,7,4,5"));
    assert_eq!(chosen(&hosts[..1], &[Some(1)], 5), "mlx5_5 mlx5_6 mlx5_7 mlx5_8 mlx5_5");
    let rails = &plans(&hosts, &[Some(1)], 1).unwrap()[0][0];
    assert!(rails.iter().map(|card| &card.name[5..]).eq(["5", "6", "7", "8", "1", "2", "3", "4"]));
    assert_eq!(loads(&hosts), 0);
}

#[test]
fn the_ranking_gives_a_reason_for_every_card() {
    let mut host = eight_cards(0);
    host.cards.push((infiniband("mlx5_9", 100, 1), 1));
    host.cards
        .push((Card { problem: Some("it is down".into()), ..infiniband("mlx5_10", 0, 0) }, 1));
    let reasons = reasons(&host, Some(1));
    assert_eq!(reasons.len(), host.cards.len());
    assert_eq!(
        [0, 1, 4, 8, 9, 10, 11, 12].map(|line| &*reasons[line]),
        [
            "1 mlx5_5: chosen: the best card of the best network",
            "1 mlx5_6: as good as mlx5_5: ranks and endpoints take turns",
            "2 mlx5_1: farther from these CPUs than mlx5_5",
            "6 mlx5_9: slower than mlx5_5",
            "7 mlx5_0: InfiniBand through verbs is a better kind of network",
            "8 eth0: InfiniBand through verbs is a better kind of network",
            "0 mlx5_1: the verbs backend drives its port directly",
            "0 mlx5_10: it is down",
        ]
    );
}

#[test]
fn equal_cards_get_equal_shares_of_any_number_of_ranks_and_endpoints() {
    for (cards, ranks, endpoints) in
        (0..8 * 12 * 5).map(|n| (1 + n % 8, 1 + n / 8 % 12, 1 + n / 96))
    {
        let host = Table::new((0..cards).map(|n| card(Slingshot, &format!("cxi{n}"), 200)));
        let mut shares = BTreeMap::from_iter(host.cards.iter().map(|(it, _)| (it.name.clone(), 0)));
        for plan in plans(&[host], &vec![None; ranks], endpoints).unwrap() {
            let own = std::collections::BTreeSet::from_iter(plan.iter().map(|it| &it[0].name));
            assert_eq!(own.len(), cards.min(endpoints), "{cards} {ranks} {endpoints}");
            plan.iter().for_each(|it| *shares.get_mut(&it[0].name).unwrap() += 1);
        }
        let (least, most) = (shares.values().min().unwrap(), shares.values().max().unwrap());
        assert!(most - least <= 1, "{ranks} ranks of {endpoints} endpoints: {shares:?}");
    }
}

fn four_slingshot_cards(host: usize) -> Table {
    // As on several such machines, the cards' numbers do not follow their nodes'.
    let fast = [3, 1, 0, 2].into_iter().enumerate();
    let fast = fast.map(|(n, node)| (card(Slingshot, &format!("cxi{n}"), 200), node));
    let others = [management(host), infiniband("mlx5_1", 400, 1), ethernet(host, 25)];
    Table::placed(fast.chain(others.map(|card| (card, 0))))
}

#[test]
fn four_slingshot_cards_beat_a_management_port_and_one_card_for_storage() {
    let host = [four_slingshot_cards(0)];
    assert_eq!(chosen(&host, &[0, 1, 2, 3].map(Some), 1), "cxi2, cxi1, cxi3, cxi0");
    assert_eq!(chosen(&host, &[None; 2], 2), "cxi0 cxi2, cxi1 cxi3");
    assert_eq!(reasons(&host[0], None)[4], "2 mlx5_1: Slingshot through fabric is faster");
}

#[test]
fn efa_beats_ethernet_unless_libfabric_or_a_host_lacks_it() {
    let with_efa = |host| Table::new([ethernet(host, 100), card(Efa, "rdmap0s6-rdm", 0)]);
    assert_eq!(kind(&[with_efa(0), with_efa(1)]), Efa);
    assert_eq!(kind(&[0, 1].map(|host| Table { lacks: vec![Efa], ..with_efa(host) })), Tcp);
    assert_eq!(kind(&[with_efa(0), Table::new([ethernet(1, 100)]), with_efa(2)]), Tcp);
}

#[test]
fn omni_path_takes_its_own_providers_before_its_verbs() {
    let hosts = |lacks: &[Kind]| {
        let own = [OmniPathVerbs, RxmOther, Psm2, Opx].map(|kind| card(kind, "hfi1_0", 100));
        let cards = |host| own.clone().into_iter().chain([management(host), ethernet(host, 25)]);
        [0, 1].map(|host| Table { lacks: lacks.to_vec(), ..Table::new(cards(host)) })
    };
    assert_eq!(kind(&hosts(&[])), Opx);
    assert_eq!(kind(&hosts(&[Opx])), Psm2);
    assert_eq!(kind(&hosts(&[Opx, Psm2])), OmniPathVerbs);
}

#[test]
fn soft_roce_loses_to_a_fast_ethernet_unless_it_is_named_or_tcp_cannot_be_had() {
    let hosts = |gigabits, named, lacks: &[Kind]| {
        [0, 1].map(|host| {
            let tcp = ethernet(host, gigabits);
            let soft = Card { kind: SoftRoce, merit: Merit { named, ..tcp.merit }, ..tcp.clone() };
            Table { lacks: lacks.to_vec(), ..Table::new([soft, tcp]) }
        })
    };
    assert_eq!(kind(&hosts(100, false, &[])), Tcp);
    assert_eq!(kind(&hosts(100, false, &[Tcp])), SoftRoce);
    for hosts in [hosts(100, true, &[]), hosts(10, false, &[])] {
        assert_eq!((kind(&hosts), loads(&hosts)), (SoftRoce, 0));
    }
}

#[test]
fn hosts_that_differ_settle_on_what_they_share() {
    let with = |host, cards: &[Card]| Table::new(cards.iter().cloned().chain([ethernet(host, 25)]));
    assert_eq!(kind(&[eight_cards(0), four_slingshot_cards(1)]), InfiniBand);
    assert_eq!(kind(&[eight_cards(0), with(1, &[management(1)])]), Roce);
    assert_eq!(kind(&[with(0, &[infiniband("a", 400, 1)]), with(1, &[management(1)])]), Tcp);
    // Another subnet, and a build without verbs.
    assert_eq!(kind(&[eight_cards(0), with(1, &[infiniband("a", 400, 2)])]), Tcp);
    assert_eq!(kind(&[eight_cards(0), with(1, &[card(RxmInfiniBand, "a", 400)])]), RxmInfiniBand);

    let both = with(0, &[infiniband("fast", 400, 1), infiniband("shared", 100, 2)]);
    assert_eq!(chosen(&[both, with(1, &[infiniband("only", 200, 2)])], &[None], 1), "shared, only");
    let error = plans(&[eight_cards(0), Table::default()], &[None], 1).unwrap_err();
    assert_eq!(error.to_string(), "no libfabric");
}

#[test]
fn endpoints_spread_over_equal_subnets_and_ranks_only_within_one() {
    let cabled = |managers: [u16; 4]| {
        Table::new((0..4).map(|n| infiniband(&format!("mlx5_{n}"), 200, managers[n])))
    };
    let hosts = [cabled([1, 1, 2, 2]), cabled([2, 1, 2, 1])];
    let expected = "mlx5_0 mlx5_2, mlx5_1 mlx5_3, mlx5_1 mlx5_0, mlx5_3 mlx5_2";
    assert_eq!(chosen(&hosts, &[None; 2], 2), expected);
    let plans = plans(&hosts, &[None; 2], 3).unwrap();
    let subnets = |plan: &[Vec<Card>]| Vec::from_iter(plan.concat().iter().map(|card| card.subnet));
    assert!(plans.iter().all(|plan| subnets(plan) == subnets(&plans[0]) && plan[2].len() == 4));
    // A lone card of the same speed, on a fabric for storage.
    assert_eq!(chosen(&[cabled([1, 2, 2, 2])], &[None], 4), "mlx5_1 mlx5_2 mlx5_3 mlx5_1");
}

#[test]
fn endpoints_keep_to_the_default_route_and_to_a_subnet_that_hosts_could_not_compare() {
    let host = |kind, default_route: bool, n: usize| {
        let wire = |wire| at(card(kind, &format!("eth{wire}"), 25), &format!("10.{wire}.0.{n}/16"));
        let first = Card { merit: Merit { default_route, ..wire(0).merit }, ..wire(0) };
        Table::new([first, wire(1)])
    };
    let cards = |kind, default| chosen(&[1, 2].map(|n| host(kind, default, n)), &[None], 2);
    assert_eq!(cards(Tcp, false), "eth0 eth1, eth0 eth1");
    assert_eq!(cards(Tcp, true), "eth0 eth0, eth0 eth0");
    assert_eq!(cards(RxmOther, false), "eth0 eth0, eth0 eth0");
}

#[test]
fn roce_cards_with_a_subnet_each_are_one_routed_network() {
    let host = |host| {
        let fast = |n| at(card(Roce, &format!("rail{n}"), 400), &format!("10.{n}.{host}.1/31"));
        Table::new([management(host), fast(1), fast(2)])
    };
    assert_eq!(chosen(&[host(0), host(1)], &[None; 2], 1), "rail1, rail2, rail1, rail2");
}

/// Each host is a list of `ADDRESS/BITS/KIND`. A number is a card's speed.
fn addresses(hosts: &[&str]) -> String {
    let interface = |text: &str| {
        let (subnet, kind) = text.rsplit_once('/').unwrap();
        let mut card = at(card(Tcp, kind, kind.parse().unwrap_or(0)), subnet);
        card.merit.default_route = kind == "out";
        card.merit.reach = match kind {
            "bridge" => Reach::Doubtful,
            "veth" => Reach::Possible,
            _ => Reach::Likely,
        };
        card
    };
    let hosts = Vec::from_iter(hosts.iter().map(|host| Table::new(host.split(' ').map(interface))));
    let address = |plan: &Vec<Vec<Card>>| plan[0][0].subnet.address().unwrap().to_string();
    Vec::from_iter(plans(&hosts, &[None], 1).unwrap().iter().map(address)).join(" ")
}

#[test]
fn an_ip_subnet_must_have_every_host() {
    let [a, b] = [1, 2].map(|n| format!("10.{n}.0.2/24/out 192.0.2.{n}/24/veth fd00::{n}/64/veth"));
    assert_eq!(addresses(&[&a, &a, &b]), "192.0.2.1 192.0.2.1 192.0.2.2");
    assert_eq!(addresses(&[&a, &b, "10.3.0.2/24/out fd00::3/64/veth"]), "fd00::1 fd00::2 fd00::3");
}

#[test]
fn an_address_that_two_hosts_have_is_passed_over() {
    let [a, b] = [1, 2].map(|n| format!("10.0.2.15/24/1 192.0.2.{n}/24/veth"));
    assert_eq!(addresses(&[&a, &b]), "192.0.2.1 192.0.2.2");
}

#[test]
fn routed_hosts_keep_their_best_interfaces_and_agree_on_a_family() {
    for (best, shared) in [("100", "1"), ("out", "bridge")] {
        let [a, b] = [1, 2].map(|n| format!("10.{n}.0.2/24/{best} 192.0.2.{n}/24/{shared}"));
        assert_eq!(addresses(&[&a, &b]), "10.1.0.2 10.2.0.2");
    }
    assert_eq!(addresses(&["10.1.0.2/24/out fd01::1/64/out", "fd02::1/64/out"]), "fd01::1 fd02::1");
}

/// A tree like `/sys`, which goes when it is dropped.
struct Tree(PathBuf);

impl Tree {
    /// Each line is a file and its text. Text that starts with `../` makes a link.
    fn new(name: &str, files: &str) -> Self {
        let root = std::env::temp_dir().join(format!("photon-{name}-{}", std::process::id()));
        for (file, text) in files.lines().filter_map(|line| line.trim().split_once(' ')) {
            let file = root.join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            match text.starts_with("../") {
                true => std::os::unix::fs::symlink(text, file).unwrap(),
                false => std::fs::write(file, format!("{text}\n")).unwrap(),
            }
        }
        Self(root)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

#[test]
fn nearness_is_the_firmwares_distance_to_the_ranks_nearest_node() {
    let tree = Tree::new(
        "nodes",
        "devices/system/node/online 0,2,10
        devices/system/node/node0/cpulist 0-3,12-15
        devices/system/node/node2/cpulist 4-7
        devices/system/node/node10/cpulist 8,9-11
        devices/system/node/node0/distance 10 12 32
        devices/system/node/node10/distance 32 30 10
        a/numa_node 0
        b/numa_node 10
        c/numa_node -1",
    );
    let from = |cpus: &[usize]| {
        let mut set = CpuSet::new();
        cpus.iter().for_each(|&cpu| set.set(cpu));
        ["a", "b", "c", "d"].map(|device| Sysfs::at(&tree.0, Some(set)).distance(device))
    };
    assert_eq!([from(&[13]), from(&[4])], [[10, 32, 10, 10], [12, 30, 10, 10]]);
    assert_eq!([from(&[8]), from(&[0, 11])], [[32, 10, 10, 10], [10; 4]]);
}

#[test]
fn libfabrics_cards_are_foreseen_from_the_kernels_devices() {
    let port = |device, driver, state, rate, layer| {
        let device = format!("class/infiniband/{device}");
        format!(
            "{device}/device/driver ../../bus/pci/drivers/{driver}\n{device}/ports/1/state {state}
            {device}/ports/1/rate {rate} Gb/sec (4X)\n{device}/ports/1/link_layer {layer}\n"
        )
    };
    let files = [
        port("opap1", "hfi1", "4: ACTIVE", "100", "InfiniBand"),
        port("ibp2s0", "mlx5_core", "4: ACTIVE", "400", "InfiniBand"),
        port("ibp3s0", "mlx5_core", "1: DOWN", "10", "InfiniBand"),
        port("rdmap0s6", "efa", "4: ACTIVE", "100", "Unknown"),
        port("soft", "e1000", "4: ACTIVE", "2.5", "Ethernet"),
        "class/infiniband/soft/node_desc rxe\nclass/cxi/cxi0/dev 1:0".to_owned(),
    ];
    let tree = Tree::new("devices", &files.concat());
    let cards = Sysfs::at(&tree.0, None).foresee_libfabric();
    assert_eq!(
        Vec::from_iter(cards.iter().map(|card| (card.kind, card.merit.megabits))),
        [
            (Slingshot, u32::MAX),
            (RxmSoftware, 2500),
            (Opx, 100_000),
            (Psm2, 100_000),
            (RxmOther, 100_000),
            (RxmInfiniBand, 400_000),
            (Efa, u32::MAX),
        ]
    );
}
