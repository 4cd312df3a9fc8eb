//! Judges network interfaces, so that a job does not listen on a bridge that leads nowhere.

use std::ffi::c_char;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use photon_sys::cards::{self, Merit, Reach, within};
use photon_sys::settings::Settings;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::INTERFACE;

/// The merit of address `ip` on the interface `name`.
pub fn merit(name: &str, ip: IpAddr) -> Merit {
    if ip.is_loopback() || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        return Merit { reach: Reach::Never, ipv4: ip.is_ipv4(), ..Merit::default() };
    }
    let routes = std::fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let default_route = has_default_route(&routes, name);
    let (running, driver, bus) = inspect(name).unwrap_or((true, String::new(), String::new()));
    let card = !["", "N/A", "tun", "tap"].contains(&bus.as_str()) && driver != "bonding";
    let reach = match driver.as_str() {
        _ if !running => Reach::Down,
        _ if matches!(ip, IpAddr::V4(ip) if ip.is_link_local()) => Reach::LinkLocal,
        _ if card || default_route => Reach::Likely,
        "bridge" | "dummy" | "tun" | "ifb" | "openvswitch" => Reach::Doubtful,
        _ => Reach::Possible,
    };
    // Virtual interfaces make up their speed.
    let speed = (card || driver == "bonding")
        .then(|| std::fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok());
    let megabits = speed.flatten().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    Merit { reach, megabits, default_route, ipv4: ip.is_ipv4(), ..Merit::default() }
}

/// Whether the kernel's table of `routes` sends everything else through `name`.
fn has_default_route(routes: &str, name: &str) -> bool {
    routes.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields.first() == Some(&name) && fields.get(7) == Some(&"00000000")
    })
}

/// Whether the interface has a carrier, its driver, and its place on a bus. The kernel is asked,
/// because `/sys` may show another network namespace.
fn inspect(name: &str) -> Option<(bool, String, String)> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    const SIZE: usize = 196;
    const DRIVER: usize = 4;
    const BUS: usize = 100;

    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let socket = socket.ok()?;
    let mut answer = [0; SIZE];
    answer[..4].copy_from_slice(&ETHTOOL_GDRVINFO.to_ne_bytes());
    // SAFETY: an all-zero request is valid, its name keeps a final zero, and `answer` is as large
    // as `struct ethtool_drvinfo`.
    let running = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *to = from as c_char;
        }
        if libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS as _, &mut request) != 0 {
            return None;
        }
        let running = i32::from(request.ifr_ifru.ifru_flags) & libc::IFF_RUNNING != 0;
        request.ifr_ifru.ifru_data = answer.as_mut_ptr().cast();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request);
        running
    };
    let field = |at: usize| {
        answer[at..at + 32].iter().take_while(|&&b| b != 0).map(|&b| char::from(b)).collect()
    };
    Some((running, field(DRIVER), field(BUS)))
}

/// An address of this host that `PHOTON_FABRIC_INTERFACE` names, if it is set and names any: one of IPv4 if
/// there is one, and none that is valid on its link alone if there is another.
pub fn named_address(settings: &Settings) -> Option<IpAddr> {
    let (list, all) = (settings.text(&INTERFACE)?, if_addrs::get_if_addrs().ok()?);
    let named = all.iter().filter(|it| matches(list, &it.name, Some(it.ip())));
    named
        .min_by_key(|it| (it.is_loopback(), it.is_link_local(), it.ip().is_ipv6()))
        .map(|it| it.ip())
}

/// Whether any of a `list` of names, addresses and subnets means `ip` on the interface `name`.
pub fn matches(list: &str, name: &str, ip: Option<IpAddr>) -> bool {
    cards::names(list).any(|wanted| means(wanted, name, ip))
}

fn means(wanted: &str, name: &str, ip: Option<IpAddr>) -> bool {
    let (address, bits) = wanted.split_once('/').unwrap_or((wanted, ""));
    let (Ok(address), Some(ip)) = (address.trim().parse(), ip) else {
        return wanted.eq_ignore_ascii_case(name);
    };
    let width = if ip.is_ipv4() { 32 } else { 128 };
    within(
        ip,
        address,
        if bits.is_empty() { width } else { bits.trim().parse().unwrap_or(u8::MAX) },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_chosen_by_name_address_or_subnet() {
        let ip = "10.1.2.3".parse().ok();
        for wanted in ["ib0", "IB0", "10.1.2.3", "10.1.0.0/16", "0.0.0.0/0", "eth0, ib0", "ib0+ib1"]
        {
            assert!(matches(wanted, "ib0", ip), "{wanted}");
        }
        for wanted in ["ib", "10.1.2.4", "10.2.0.0/16", "10.1.2.3/33", "10.1.2.3/x", "::/0"] {
            assert!(!matches(wanted, "ib0", ip), "{wanted}");
        }
        assert!(matches("::/0", "ib0", "fd00::1".parse().ok()));
    }

    #[test]
    fn only_a_route_with_an_empty_mask_is_the_default() {
        let routes = "eth0\t00000000\t0100000A\t0003\t0\t0\t0\t00000000\t0\t0\t0\n\
                      br0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\t0\t0\n";
        assert!(has_default_route(routes, "eth0"));
        assert!(!has_default_route(routes, "br0"));
    }
}
