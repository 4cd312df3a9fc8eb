//! `PHOTON_TRACE`.

use std::path::Path;

use photon::{Config, Filter, Group, Notify, Photon};
use serde_json::{Value, json};

use crate::support::{PHOTON, as_ranks, command, finish, is_rank, photon};

const PUTS: u64 = 2000;

/// Each rank's entries.
fn timelines(folder: &Path) -> Vec<Vec<Value>> {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    let parse = |file| std::fs::read_to_string(file).unwrap().parse::<Value>().unwrap();
    files.into_iter().map(|file| parse(file)["traceEvents"].as_array().unwrap().clone()).collect()
}

fn named<'a>(entries: &'a [Value], name: &str, phase: &str) -> Vec<&'a Value> {
    entries.iter().filter(|entry| entry["name"] == name && entry["ph"] == phase).collect()
}

/// Rank 0 puts, and both meet. Then rank 1 waits until it is killed.
fn play() {
    let photon = Photon::init(Config::from_env().unwrap()).unwrap();
    let (endpoint, inbox) =
        (photon.endpoint(0).unwrap().into_shared(5000), photon.alloc(8).unwrap());
    let place = photon.exchange(&inbox).unwrap()[1].at(0);
    for id in 0..PUTS {
        match photon.rank() {
            0 => endpoint.put_with_completion(1, &[id], place, Notify::remote(id)).unwrap(),
            _ => drop(endpoint.next_event(Filter::REMOTE).unwrap()),
        }
    }
    endpoint.barrier(&Group::ALL).unwrap();
    if photon.rank() == 1 {
        endpoint.wait_until(&inbox, 0, |_| false, None).unwrap();
    }
}

#[test]
fn each_rank_writes_its_posts_events_and_waits_even_if_it_is_killed() {
    if is_rank() {
        return play();
    }
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("a \"new\" folder");
    finish(as_ranks("-n 2 --time-limit 5s").env("PHOTON_TRACE", &folder))
        .fails(124, "in wait_until");
    let [sender, receiver] = &timelines(&folder)[..] else {
        panic!("there is not one file for each rank")
    };
    assert_eq!(named(receiver, "process_name", "M")[0]["args"]["name"], "rank 1");
    let (puts, ids) = (named(sender, "put", "X"), named(receiver, "remote id", "i"));
    assert_eq!((puts.len(), ids.len()), (PUTS as usize, PUTS as usize));
    for (id, (put, event)) in puts.iter().zip(ids).enumerate() {
        assert_eq!(put["args"], json!({"endpoint": 0, "peer": 1, "bytes": 8, "remote id": id}));
        assert_eq!(event["args"], json!({"endpoint": 0, "peer": 0, "bytes": 8, "remote id": id}));
    }
    assert!(puts.is_sorted_by_key(|put| put["ts"].as_f64()));
    assert_eq!(named(sender, "barrier", "X").len(), 1);
    let open = |entries: &[Value]| {
        entries
            .iter()
            .map(|entry| i32::from(entry["ph"] == "B") - i32::from(entry["ph"] == "E"))
            .sum::<i32>()
    };
    assert_eq!((open(sender), open(receiver), named(receiver, "wait_until", "B").len()), (0, 1, 1));
}

#[test]
fn a_timeline_ends_at_the_limit_of_a_files_size() {
    if !crate::support::has_libfabric() {
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let script = "ulimit -f 400; exec $0 --backend fabric bench put-latency --sizes 8 --time 1s";
    finish(command("sh", "-c").args([script, PHOTON]).env("PHOTON_TRACE", scratch.path()))
        .success();
    let all = timelines(scratch.path());
    assert!(
        all.len() == 2
            && all.iter().all(|entries| entries.last().unwrap()["name"] == "the timeline is full")
    );
}

#[test]
fn a_folder_that_cannot_be_made_fails_init() {
    let outcome = finish(photon("bench put-latency").env("PHOTON_TRACE", "/dev/null/traces"));
    outcome.fails(1, "for PHOTON_TRACE: Not a directory");
}
