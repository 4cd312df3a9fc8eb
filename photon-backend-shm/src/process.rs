//! Reading a neighbour's own memory through the kernel, where that is allowed.

use crate::socket::Name;

/// A neighbour's process.
#[derive(Clone, Copy)]
pub struct Process {
    pub id: libc::pid_t,
    /// Where it keeps its [`Name`], which tells it from a later process with the same id.
    pub name_address: u64,
}

impl Process {
    /// Copies `len` bytes at its `address` to `to`, and says whether they are those of `name`.
    ///
    /// # Safety
    /// The bytes at `to` may be written.
    pub unsafe fn read(self, name: Name, address: u64, to: *mut u8, len: usize) -> bool {
        let mut found = !name.0;
        let part = |start: *mut u8, len| libc::iovec { iov_base: start.cast(), iov_len: len };
        let ours = [part(to, len), part((&raw mut found).cast(), 8)];
        let theirs = [part(address as *mut u8, len), part(self.name_address as *mut u8, 8)];
        // SAFETY: the caller's, and the kernel checks the other side.
        let read =
            unsafe { libc::process_vm_readv(self.id, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) };
        read == len as isize + 8 && found == name.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mapped_bytes_of_the_named_process_count_as_read() {
        let (name, source, mut found) = (Name(7), [1u8, 2, 3], [0u8; 3]);
        let name_address = (&raw const name.0).expose_provenance() as u64;
        let own = Process { id: std::process::id() as i32, name_address };
        let address = source.as_ptr().expose_provenance() as u64;
        // SAFETY: the destination has three bytes.
        let mut read = |name, address| unsafe { own.read(name, address, found.as_mut_ptr(), 3) };
        assert_eq!(
            [read(name, 8), read(Name(8), address), read(name, address)],
            [false, false, true]
        );
        assert_eq!(found, source);
    }
}
