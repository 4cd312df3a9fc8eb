//! Long transfers over two devices, which `PHOTON_RAILS` and the backend's variable choose.

use photon::{Event, Notify};

use crate::pair::{Rank, pair};

const LEN: usize = 2 << 20;

fn striped(rank: &Rank) -> [usize; 2] {
    ["striped_bytes", "card_1_striped_bytes"].map(|name| rank.attribute(name).parse().unwrap())
}

#[test]
#[ignore = "needs two RDMA devices"]
fn puts_and_gets_take_both_devices() {
    let pattern: Vec<u32> = (0..LEN as u32 / 4).map(|n| n.wrapping_mul(0x9e37_79b9)).collect();
    pair(
        |config, _| config,
        |rank| {
            assert_ne!(rank.attribute("device"), rank.attribute("card_1_device"));
            let (region, mut found) = (rank.photon.alloc(LEN).unwrap(), vec![0u32; LEN / 4]);
            let to = rank.photon.exchange(&region).unwrap()[rank.other].at(0);
            if rank.other == 0 {
                assert!(matches!(rank.next(), Event::Remote { id: 1, len: LEN, .. }));
            } else {
                // The second rail connects meanwhile.
                while striped(rank)[1] == 0 {
                    rank.endpoint.get(1, &region, to).unwrap();
                }
                let mut before = striped(rank);
                let mut expect_both = |rank: &Rank| {
                    let [first, second] = [0, 1].map(|rail| striped(rank)[rail] - before[rail]);
                    assert!(first > 0 && second > 0 && first + second > LEN * 7 / 8);
                    before = striped(rank);
                };
                region.write(0, &pattern).unwrap();
                rank.endpoint.put_with_completion(1, &region, to, Notify::both(1, 1)).unwrap();
                assert!(matches!(rank.next(), Event::Local { id: 1, .. }));
                expect_both(rank);
                region.write(0, &found).unwrap();
                rank.endpoint.get(1, &region, to).unwrap();
                expect_both(rank);
            }
            region.read(0, &mut found).unwrap();
            assert!(found == pattern, "the bytes differ");
            rank.barrier.wait();
        },
    );
}
