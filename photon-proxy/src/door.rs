//! Where clients find a proxy.

use std::fmt;
use std::fs::{self, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::PathBuf;

use photon_backend_shm::Socket;
use photon_core::{Error, Result, error};
use photon_sys::os_error;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

/// The name of a Unix socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// One that needs no file, and that only its own network namespace knows.
    Abstract(String),
    /// One that crosses namespaces.
    Path(PathBuf),
}

impl Address {
    /// What [`parse`](Self::parse) takes, for an error's text.
    pub const FORMS: &str = "a socket's path with a / in it, or @NAME, of up to 107 bytes";

    /// Reads `@NAME` or a path. A bare word could be either, or a misspelt `yes`.
    pub fn parse(text: &str) -> Option<Self> {
        let address = match text.strip_prefix('@') {
            Some("") => return None,
            Some(name) => Self::Abstract(name.into()),
            None => text.contains('/').then(|| Self::Path(text.into()))?,
        };
        (text.len() <= 107 && address.socket().is_ok()).then_some(address)
    }

    fn socket(&self) -> rustix::io::Result<SocketAddrUnix> {
        match self {
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name.as_bytes()),
            Self::Path(path) => SocketAddrUnix::new(path),
        }
    }

    pub(crate) fn connect(&self) -> rustix::io::Result<Socket> {
        Socket::connect(&self.socket()?)
    }

    /// Removes its file if that is a socket on which nobody listens. Says whether no file is left.
    pub fn sweep(&self) -> bool {
        let Self::Path(path) = self else { return true };
        let Ok(found) = fs::symlink_metadata(path) else { return true };
        found.file_type().is_socket()
            && matches!(self.connect(), Err(Errno::CONNREFUSED))
            && fs::remove_file(path).is_ok()
    }

    /// Why a call to it has failed.
    pub(crate) fn unreachable(&self, errno: Errno) -> Error {
        let why = match (errno, self) {
            (Errno::ACCESS, _) => "it belongs to another user",
            (Errno::CONNREFUSED, Self::Abstract(_)) => {
                "none listens there in this network namespace. Only a path crosses namespaces"
            }
            (Errno::CONNREFUSED | Errno::NOENT, _) => "none listens there",
            (Errno::MFILE | Errno::NFILE, _) => return os_error("call the proxy", errno),
            _ => &errno.to_string(),
        };
        error!(Unavailable, "cannot reach the proxy at {self}: {why}")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract(name) => write!(f, "@{name}"),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}

/// Fails where this process cannot tell its own user from others: a socket gives all users that its
/// namespace does not map as one number.
pub(crate) fn check_user() -> Result<()> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let own = rustix::process::geteuid().as_raw().to_string();
    if own != read("/proc/sys/kernel/overflowuid").trim()
        || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
    {
        return Ok(());
    }
    Err(error!(
        Unavailable,
        "a proxy is for one user, and this process cannot tell users apart: it is user {own}, as is \
         everybody whom its user namespace does not map. Map it to another number"
    ))
}

/// A socket that listens for this user's clients. Dropping it removes its file.
pub struct Door {
    pub(crate) socket: Socket,
    address: Address,
}

impl Door {
    /// Listens at `address`, in place of a dead proxy if need be.
    pub fn open(address: &Address) -> Result<Self> {
        check_user()?;
        address.sweep();
        let socket =
            address.socket().and_then(|name| Socket::listen(&name)).map_err(
                |errno| match errno {
                    Errno::ADDRINUSE => {
                        error!(
                            Unavailable,
                            "cannot listen at {address}: a proxy or a file is there"
                        )
                    }
                    _ => os_error(&format!("listen at {address}"), errno),
                },
            )?;
        if let Address::Path(path) = address {
            // Callers are checked anyway.
            let _ = fs::set_permissions(path, Permissions::from_mode(0o600));
        }
        Ok(Self { socket, address: address.clone() })
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if let Address::Path(path) = &self.address {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_path_or_a_name_and_never_a_bare_word() {
        for text in ["@one", "/run/a b", "./here"] {
            assert_eq!(Address::parse(text).unwrap().to_string(), text);
        }
        for text in ["", "@", "ye", "/a\0b", &"/long".repeat(22)] {
            assert_eq!(Address::parse(text), None, "{text:?}");
        }
    }
}
