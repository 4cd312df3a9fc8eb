//! What ranks say at init, and what arrives at each backend's listener.

use photon::internal::{Hello, Report, decode};
use photon_backend_fabric::parsers::Address;
use photon_core::ErrorKind;

use super::expand;

const JOB: u64 = 0x0123_4567_89ab_cdef;
const SIZE: usize = 3;

const WORDS: &[&[u8]] = &[
    &JOB.to_le_bytes(),
    &1u64.to_le_bytes(),
    &3u64.to_le_bytes(),
    &[0xff; 8],
    &[2, 0, 0, 0],
    &[10, 0],
    &[0, 0],
    &[0xff, 0xff, 0xff, 0xff, 0x0f],
    // The headers of a custom allgather's two ranks.
    &[0, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0],
];

pub fn messages(input: &[u8]) -> bool {
    let bytes = expand(input, WORDS);
    for message in [bytes.clone(), [photon::internal::INIT_PREFIX.as_flattened(), &bytes].concat()]
    {
        let errors = [decode::<Hello>(0, &message).err(), decode::<Report>(0, &message).err()];
        for error in errors.iter().flatten() {
            assert!(error.peer() == Some(0) && error.to_string().contains("rank 0"), "{error:?}");
        }
    }
    custom_allgather(&bytes);
    if let Some(address) = Address::decode(&bytes) {
        assert!(address.encode() == bytes && !address.text().is_empty());
    }

    let ours = bytes.starts_with(&JOB.to_le_bytes());
    let callers = [photon_sys::backend::caller, photon_backend_verbs::caller];
    let callers = callers.map(|caller| caller(&bytes, JOB, SIZE));
    for &rank in callers.iter().flatten() {
        assert!(ours && rank < SIZE && usize::from(bytes[8]) == rank, "a stranger is rank {rank}");
    }
    let neighbour = photon_backend_shm::parse_message(&bytes, JOB);
    assert!(neighbour.is_none() || (bytes.starts_with(&JOB.to_ne_bytes()) && bytes.len() == 32));
    neighbour.is_some() || callers.iter().any(Option::is_some)
}

/// An allgather function of the caller's that answers with `bytes`.
fn custom_allgather(bytes: &[u8]) {
    let mut rest = Vec::from(bytes).into_iter();
    let gather = move |_: &[u8], all: &mut [u8]| {
        all.iter_mut().zip(&mut rest).for_each(|(to, byte)| *to = byte);
        Ok(())
    };
    match photon_bootstrap::from_functions(0, 2, gather).unwrap().allgather(b"own") {
        Ok(blocks) => assert!(blocks.len() == 2 && blocks[1].len() <= photon_bootstrap::MAX_BLOCK),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Bootstrap),
    }
}
