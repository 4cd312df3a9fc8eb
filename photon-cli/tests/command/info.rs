//! `photon info`.

use serde_json::{Value, json};

use crate::support::{finish, photon};

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).unwrap()
}

#[test]
fn it_reports_backends_routes_and_settings_even_in_a_slurm_step() {
    let variables =
        [("PHOTON_TIMEOUT", "5s"), ("PHOTON_TIMOUT", "1"), ("SLURM_STEP_NUM_TASKS", "4")];
    let info: Value = finish(photon("info --json").envs(variables)).success().parse().unwrap();
    assert_eq!(info["routes"]["same_host"], "shm");
    assert_eq!(named(&info["backends"], "shm")["available"], true);
    for name in ["fabric", "verbs", "dapl", "ugni"] {
        let backend = named(&info["backends"], name);
        assert_eq!(backend["available"], backend["problem"].is_null());
    }
    let timeout = named(&info["settings"], "PHOTON_TIMEOUT");
    assert_eq!((&timeout["value"], &timeout["set"]), (&json!("5s"), &json!(true)));
    assert_eq!(named(&info["attributes"], "timeout_ms")["value"], "5000");
    assert_eq!(named(&info["attributes"], "max_datagram")["value"], "4064");
    for device in named(&info["backends"], "fabric")["devices"].as_array().unwrap() {
        assert!(device["attributes"]["datagrams"].is_string(), "{device}");
    }
    let warning = "PHOTON_TIMOUT is not a setting of Photon; did you mean PHOTON_TIMEOUT?";
    assert_eq!(info["warnings"][0], warning);
}

#[test]
fn a_named_backend_is_the_only_route() {
    let text = finish(&mut photon("info --backend shm")).success();
    assert!(text.contains("same host    shm\n  other hosts  none\n"), "{text}");
    assert!(text.contains("* PHOTON_BACKEND"), "{text}");
}

#[cfg(not(feature = "verbs"))]
#[test]
fn an_unavailable_backend_comes_with_its_remedy() {
    let text = finish(&mut photon("--backend verbs info")).success();
    let line = |start| text.lines().find(|line| line.starts_with(start)).unwrap();
    assert!(line("  verbs: unavailable").contains("--features verbs"), "{text}");
    assert!(line("warning: a job would not start").contains("verbs"), "{text}");
}

#[test]
fn every_wrong_setting_is_named_and_the_rest_is_still_shown() {
    let outcome =
        finish(photon("info").envs([("PHOTON_BACKEND", "tcp"), ("PHOTON_TIMEOUT", "soon")]));
    outcome.fails(1, "PHOTON_BACKEND is \"tcp\", but must be one of");
    outcome.fails(1, "PHOTON_TIMEOUT is \"soon\"");
    assert!(outcome.out.contains("shm: available"), "{outcome:#?}");
}

#[test]
fn it_ranks_the_cards_and_gives_the_reasons() {
    if !crate::support::has_libfabric() {
        return;
    }
    let loopback = [("PHOTON_BACKEND", "fabric"), ("PHOTON_FABRIC_INTERFACE", "127.0.0.1")];
    let info: Value = finish(photon("info --json").envs(loopback)).success().parse().unwrap();
    let card = &info["cards"][0];
    let facts = ["name", "backend", "kind", "subnet"].map(|key| card[key].as_str().unwrap());
    assert_eq!(facts, ["lo", "fabric", "TCP", "127.0.0.0/8"]);
    assert_eq!([&card["place"], &card["provider"]], [&json!(1), &info["routes"]["device"]]);
    let text = finish(photon("info").envs(loopback)).success();
    let mut lines = text.lines().skip_while(|line| !line.starts_with("Cards")).map(str::trim);
    assert!(lines.nth(1).unwrap().starts_with("1  lo           TCP through fabric"), "{text}");
    assert!(lines.next().unwrap().starts_with("chosen: "), "{text}");
}
