//! PMI's lines, as the client reads them and as `photon run` does, over a socket pair.

// The command has no library to link.
#[path = "../../../../photon-cli/src/run/server.rs"]
#[allow(dead_code)]
mod server;

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use photon_core::ErrorKind;

use self::server::Server;
use super::expand;

const REPLIES: &[&[u8]] = &[
    b"cmd=response_to_init rc=0\ncmd=maxes vallen_max=14\ncmd=my_kvsname kvsname=k\n\
      cmd=put_result\ncmd=put_result\ncmd=barrier_out\n",
    b"cmd=response_to_init\ncmd=maxes\ncmd=my_kvsname kvsname=photon-run-1-\n",
    b"cmd=response_to_init\ncmd=maxes vallen_max=",
    b"\ncmd=my_kvsname kvsname=",
    b"cmd=block value=00ff\n",
    b"cmd=block value=",
    b"cmd=put_result\n",
    b"cmd=barrier_out\n",
    b"cmd=get_result value=",
    b"cmd=get_result value=2:0102\n",
    b"cmd=get_result value=3:0102\ncmd=get_result value=03\n",
    b"cmd=block gone=",
    b" rc=-1",
    b"16777216:",
    b"18446744073709551615",
    b"\n",
];

pub fn pmi_client(input: &[u8]) -> bool {
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    launcher.set_nonblocking(true).unwrap();
    // What does not fit the socket is left out.
    let _ = launcher.write(&expand(input, REPLIES));
    launcher.shutdown(Shutdown::Write).unwrap();
    match photon_bootstrap::exchange_once(ours.as_raw_fd(), (0, 2)) {
        Ok(blocks) => assert_eq!(blocks.len(), 2),
        Err(error) => {
            let kinds = [ErrorKind::Bootstrap, ErrorKind::PeerLost, ErrorKind::Timeout];
            assert!(kinds.contains(&error.kind()), "{error:?}");
            return false;
        }
    }
    true
}

/// Besides these, the byte 0 passes the turn to the next rank, and the byte 1 ends one.
const REQUESTS: &[&[u8]] = &[
    b"cmd=init pmi_version=1\n",
    b"cmd=get_maxes\n",
    b"cmd=get_appnum\ncmd=get_universe_size\ncmd=get_my_kvsname\n",
    b"cmd=put key=k value=",
    b"cmd=get key=k\n",
    b"cmd=get key=",
    b"cmd=get_absent\n",
    b"cmd=barrier_in\n\0",
    b"cmd=allgather value=00ff\n\0",
    b"cmd=allgather value=",
    b"cmd=abort exitcode=",
    b"cmd=finalize\n",
    b"-2147483648",
    b"\n",
    b"\0",
    b"\x01",
];

pub fn pmi_server(input: &[u8]) -> bool {
    // The last rank keeps to the protocol, and has to be served whatever the others have done.
    let mut server = Server::new(3);
    let mut ranks = [(); 3].map(|()| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        [&ours, &theirs].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        server.admit(theirs);
        Some(ours)
    });
    let mut say = |server: &mut Server, rank: usize, text: &[u8]| {
        let mut replies = Vec::new();
        if let Some(socket) = &mut ranks[rank] {
            let _ = socket.write(text);
            server.serve(rank);
            let _ = socket.read_to_end(&mut replies);
            if text.ends_with(&[1]) {
                ranks[rank] = None;
                server.exited(rank);
            }
        }
        String::from_utf8(replies).expect("replies are text")
    };
    say(&mut server, 2, b"cmd=allgather value=02\n");
    let (text, mut served) = (expand(input, REQUESTS), false);
    for (turn, text) in text.split_inclusive(|&byte| byte <= 1).enumerate() {
        let text = text.strip_suffix(&[0]).unwrap_or(text);
        served |= say(&mut server, turn % 2, text).contains("rc=0");
    }
    let replies = say(&mut server, 2, b"cmd=finalize\n");
    assert!(replies.lines().all(|line| line.starts_with("cmd=")), "{replies:?}");
    assert!(replies.ends_with("cmd=finalize_ack\n"), "{replies:?}");
    assert!(server.abort.is_none_or(|(rank, status)| rank < 2 && status > 0));
    served
}
